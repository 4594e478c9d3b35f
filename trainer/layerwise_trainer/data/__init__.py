"""Reading examples: one module per format, and the steps that fit them to a model."""
