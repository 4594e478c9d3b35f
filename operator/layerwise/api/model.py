"""`spec.model`: which Keras model to train."""

from typing import Any

from layerwise.api.ensemble import EnsembleFields


class ModelSpec(EnsembleFields):
    name: str | None = None
    """A built-in model."""
    factory: str | None = None
    """`module:function` that returns a Keras model."""
    file: str | None = None
    """A `.keras` file."""
    args: dict[str, Any] = {}
    """Keyword arguments of the built-in model or the factory."""
    weights: str | None = None
    """A file of initial weights."""
    config_map: str | None = None
    """A ConfigMap whose files are importable in every pod."""
