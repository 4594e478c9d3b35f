"""Tracing a model, and what the trace says about each layer."""
