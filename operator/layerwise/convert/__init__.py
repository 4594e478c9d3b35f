"""Turns Kubeflow's TFJobs into TrainingJobs that run the same program."""
