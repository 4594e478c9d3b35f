"""`spec.data`: where the examples come from."""

from typing import Any, Literal

from layerwise.api.base import Spec


class DataSpec(Spec):
    format: Literal["idx", "npz", "csv", "tfrecord", "imageFolder", "synthetic"] | None = None
    """The format of the files at `path`."""
    name: Literal["mnist-sample", "mnist", "fashion-mnist", "cifar10"] | None = None
    """A named data set. `mnist-sample` ships in the package."""
    factory: str | None = None
    """`module:function` that returns `tf.data` datasets."""
    args: dict[str, Any] = {}
    """Keyword arguments of the factory."""
    path: str | None = None
    """A file or folder: on a cluster within the claim, locally from the manifest's folder."""
    claim_name: str | None = None
    """The PersistentVolumeClaim that holds `path`."""
