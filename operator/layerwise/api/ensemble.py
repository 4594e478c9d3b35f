"""The fields of `spec.model` that only the voted perceptron uses."""

from pydantic import Field

from layerwise.api.base import Spec


class EnsembleFields(Spec):
    init_from: list[str] = Field(default=[], max_length=256)
    """Earlier runs whose nets join the ensemble."""
    memcached: str | None = None
    """`host:port` of a memcached that receives each improved net."""
