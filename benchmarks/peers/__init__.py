"""Layerwise beside stock TensorFlow strategies and PyTorch DDP. Run `python -m benchmarks.peers --help`."""
