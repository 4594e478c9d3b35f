"""`spec.training`: the recipe."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from layerwise.api.base import Spec


class OptimizerSpec(Spec):
    name: str = "adam"
    """A Keras optimizer."""
    learning_rate: PositiveFloat | None = None
    """Defaults to the optimizer's own."""
    momentum: Annotated[float, Field(ge=0, le=1)] | None = None
    """For the optimizers that have one."""


class TrainingSpec(Spec):
    batch_size: PositiveInt | Literal["auto"] = 128
    """Examples per step, over all workers."""
    epochs: PositiveInt | None = None
    """Passes over the training set. One, unless this or `steps` is given."""
    steps: PositiveInt | None = None
    """Steps to train, instead of `epochs`."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Fixes the initial weights, the order of the examples and the random layers."""
    shuffle: bool = True
    """False keeps the files' order."""
    optimizer: OptimizerSpec | None = None
    """Defaults to the compiled model's optimizer, or else to Adam."""
    checkpoint_every_seconds: float = Field(default=600, ge=0)
    """Time between checkpoints. Zero saves after every step."""
    keep_checkpoints: PositiveInt = 2
    """How many checkpoints stay in the output folder."""
    time_layers: bool = True
    """Whether sampled steps are profiled for per-layer times."""
