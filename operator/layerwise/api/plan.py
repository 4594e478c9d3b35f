"""The Plan: which task runs on what, and where each layer goes."""

from pydantic import NonNegativeInt, PositiveInt

from layerwise.api.base import Document, Mode, Role, Versioned


class TaskGpu(Document):
    resource: str
    """The extended resource of which the pod requests one."""
    model: str | None = None


class Task(Document):
    role: Role
    index: NonNegativeInt
    node: str | None = None
    """The node that the figures are for. Null while no fitting node exists."""
    cores: float = 1
    """The CPU to request."""
    memory_bytes: NonNegativeInt = 0
    """Predicted peak host memory, which the pod requests."""
    gpu: TaskGpu | None = None
    node_labels: dict[str, str] = {}
    """Hardware labels that steer the pod to a node like `node`."""
    batch_share: NonNegativeInt = 0
    """A worker's rows of each global batch."""


class LayerPlacement(Document):
    name: str
    mode: Mode
    server: NonNegativeInt | None = None
    """The index of the server that holds the layer. Null under AllReduce, and for unhosted layers without weights."""
    reason: str = ""
    predicted_seconds: float = 0
    """Forward, backward and update in one step, on the mean task that runs the layer."""
    wire_bytes: NonNegativeInt = 0
    """Bytes that the layer puts on the network in one step, over all tasks."""


class Prediction(Document):
    step_seconds: float
    wire_bytes: NonNegativeInt
    """Bytes on the network in one step, over all tasks."""
    bottleneck: str = ""


class Plan(Versioned):
    tasks: list[Task]
    """One chief, at least one worker, and any number of servers."""
    layers: list[LayerPlacement]
    micro_batches: PositiveInt = 1
    predicted: Prediction

    def tasks_of(self, role: Role) -> list[Task]:
        return sorted((task for task in self.tasks if task.role == role), key=lambda task: task.index)
