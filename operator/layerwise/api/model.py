"""`spec.model`: which Keras model to train."""

from typing import Any, Self

from pydantic import model_validator

from layerwise.api.ensemble import VOTED_PERCEPTRON, EnsembleFields


class ModelSpec(EnsembleFields):
    name: str | None = None
    """A built-in model: `softmax`, `cnn`, `alexnet` or `voted-perceptron`."""
    factory: str | None = None
    """`module:function` that returns a Keras model."""
    file: str | None = None
    """A `.keras` file, which is loaded in safe mode."""
    args: dict[str, Any] = {}
    """Keyword arguments of the built-in model or the factory."""
    imports: list[str] = []
    """Modules that define the custom layers, losses and metrics of `file`."""
    weights: str | None = None
    """A `.weights.h5` or `.keras` file of initial weights."""
    skip_mismatch: bool = False
    """Layers whose shapes differ from those in `weights` start afresh, as a new classifier must."""
    freeze: list[str] = []
    """Layers that keep their initial weights, by name or by a pattern such as `conv*`."""
    config_map: str | None = None
    """A ConfigMap whose files are importable in every pod."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if [self.name, self.factory, self.file].count(None) != 2:
            raise ValueError("give exactly one of name, factory and file")
        if self.args and self.file is not None:
            raise ValueError("args go with name or factory, not with file")
        if self.skip_mismatch and self.weights is None:
            raise ValueError("skipMismatch needs weights")
        if (self.init_from or self.memcached) and self.name != VOTED_PERCEPTRON:
            raise ValueError(f"initFrom and memcached are only for {VOTED_PERCEPTRON}")
        return self
