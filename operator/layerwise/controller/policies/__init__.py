"""Pure decisions, one module for each policy."""
