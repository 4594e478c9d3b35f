"""Synchronous training of any Keras model under a Plan. docs/architecture.md shows how the parts fit."""
