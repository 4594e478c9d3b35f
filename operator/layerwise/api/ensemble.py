"""The parts of `spec.model` that only the voted perceptron uses."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from layerwise.api.base import Spec

VOTED_PERCEPTRON = "voted-perceptron"
MEMCACHED_SCHEME = "memcached://"
MAX_NETS = 4096

Reduction = Literal["average", "vote"]


class EnsembleFields(Spec):
    init_from: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field(default=[], max_length=256)
    """For `voted-perceptron`: earlier runs whose nets come first in the ensemble. Each is an output folder, a
    `model.keras`, a stage's `.npz` or `memcached://host:port/namespace/job`."""
    memcached: str | None = Field(default=None, max_length=260, pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]{1,5})?$")
    """For `voted-perceptron`: `host:port` of a memcached that receives each improved net."""


class EnsembleArgs(Spec):
    """`spec.model.args` of the voted perceptron."""

    input_shape: list[PositiveInt] | None = Field(default=None, min_length=1)
    classes: int | None = Field(default=None, ge=2)
    nets: int = Field(default=32, ge=1, le=MAX_NETS)
    hidden: list[Annotated[int, Field(ge=1, le=2**20)]] = Field(default=[32], max_length=64)
    activation: Literal["sigmoid", "tanh", "softplus", "softsign", "elu", "gelu", "silu"] = "sigmoid"
    reduce: Reduction = "average"
    net_weights: list[NonNegativeFloat] | None = None
    stages: int = Field(default=0, ge=0, le=256)

    @model_validator(mode="after")
    def _weighs_each_net(self) -> Self:
        if self.net_weights is not None and len(self.net_weights) != self.nets:
            raise ValueError(f"netWeights has {len(self.net_weights)} entries, but there are {self.nets} nets")
        if self.net_weights is not None and not any(self.net_weights):
            raise ValueError("netWeights are all zero")
        return self
