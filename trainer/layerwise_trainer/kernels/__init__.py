"""Faster ways to compute what some Keras layers compute. They apply while the engine traces, and to no saved model."""
