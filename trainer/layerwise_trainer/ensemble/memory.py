"""How many rows the buffer of input vectors has."""

import os
from collections.abc import Iterator
from pathlib import Path

from layerwise.api.errors import InputError
from layerwise_trainer.ensemble.nets import Shape

_FLOAT_BYTES = 4
# A row as it was read (perhaps in float64), as float32, and as a tensor.
_INPUT_COPIES = 4
# A layer's sums, their activations, and the copy that the batched product transposes.
_ACTIVATION_COPIES = 3
# What TensorFlow has yet to load for the first product, and what the readers hold besides the rows.
_HEADROOM_BYTES = 192 * 2**20


def allowance_bytes(root: Path = Path("/")) -> int:
    """The least of the machine's memory and the limits of this process's control group and its parents."""
    limits = [path.read_text().strip() for path in _limit_files(root) if path.exists()]
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(limit) for limit in limits if limit != "max")])


def training_rows(count: int, shape: Shape, allowance: int) -> int:
    """The rows that fill half of the allowance, with the gradient of every activation."""
    return max(1, allowance // 2 // _row_bytes(count, shape, passes=2))


def prediction_rows(count: int, shape: Shape) -> int:
    """The rows that fill half of the allowance, or what is left of it if TensorFlow and the nets take more."""
    allowance, used = allowance_bytes(), _resident_bytes()
    rows = min(allowance // 2, allowance - used - _HEADROOM_BYTES) // _row_bytes(count, shape, passes=1)
    if rows < 1:
        needed = (used + _HEADROOM_BYTES + _row_bytes(count, shape, passes=1)) / 2**20
        raise InputError(f"the memory limit is {allowance // 2**20} MiB, but predicting needs over {needed:.0f} MiB")
    return rows


def _row_bytes(count: int, shape: Shape, passes: int) -> int:
    features, *units = shape.widths
    # The reduction makes as many tensors of the last layer's size as that layer does.
    activations = count * (sum(units) + units[-1])
    return _FLOAT_BYTES * (_INPUT_COPIES * features + passes * _ACTIVATION_COPIES * activations)


def _limit_files(root: Path) -> Iterator[Path]:
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Inside a container the group's own folder may be the root of the mount, which is the last parent.
        folders = [Path(group.lstrip("/")), *Path(group.lstrip("/")).parents]
        if not controllers:
            yield from (root / "sys/fs/cgroup" / folder / "memory.max" for folder in folders)
        elif "memory" in controllers.split(","):
            yield from (root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes" for folder in folders)


def _resident_bytes() -> int:
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if statm.exists() else 0
