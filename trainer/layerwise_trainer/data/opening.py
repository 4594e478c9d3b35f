"""From `spec.data` to sources."""

from pathlib import Path

from layerwise.api.data import DataSpec
from layerwise.api.errors import InputError
from layerwise_trainer.data.idx import open_idx
from layerwise_trainer.data.named import open_named
from layerwise_trainer.data.npz import open_npz
from layerwise_trainer.data.source import Sources


def open_sources(spec: DataSpec, folder: Path, seed: int) -> Sources | None:
    """None for synthetic data, which is made to fit the model."""
    if spec.name is not None:
        return open_named(spec.name)
    path = folder / (spec.path or "")
    match spec.format:
        case "synthetic":
            return None
        case "npz":
            return open_npz(path)
        case "idx":
            return open_idx(path)
    raise InputError(f"spec.data: cannot read {spec.format or 'a factory'} yet")
