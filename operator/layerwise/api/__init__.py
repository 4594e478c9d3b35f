"""The documents that cross process boundaries: TrainingJob, LayerGraph, Plan and Report."""
