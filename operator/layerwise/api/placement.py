"""`spec.placement`: limits on what the planner may choose."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from layerwise.api.base import Mode, Spec


class Override(Spec):
    layer: str = Field(max_length=253)
    """A name from `layerwise inspect`."""
    mode: Mode
    """The mode that the layer must have."""
    server: NonNegativeInt | None = None
    """The index of the server that must hold it."""
    split: bool = False
    """Divides a Hosted `Dense` or `Embedding` among all the servers."""


class PlacementSpec(Spec):
    strategy: Literal["Auto", "AllReduce", "ParameterServer"] = "Auto"
    """`Auto` chooses for each layer. The others give all layers that mode."""
    overrides: list[Override] = Field(default=[], max_length=256)
    """Layers whose mode is fixed."""
    micro_batches: PositiveInt | None = None
    """Parts of each worker's share that overlap in a step. Chosen by the planner when left out."""
    replan: bool = True
    """Whether a running job may move to a faster plan once its times are measured."""
