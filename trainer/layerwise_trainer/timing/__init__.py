"""Per-layer times, from TensorFlow's profiler."""
