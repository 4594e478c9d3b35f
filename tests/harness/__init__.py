"""Real programs and clusters for the tests and benchmarks."""
