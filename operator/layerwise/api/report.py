"""The Report: a run's progress and timings so far. The last one is `result.json`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from layerwise.api.base import Document, Versioned
from layerwise.api.errors import Cause
from layerwise.api.graph import MAX_LAYERS, LayerGraph

# A pod's log line that starts with a tag carries one document as JSON.
GRAPH_TAG = "@layerwise/graph "
REPORT_TAG = "@layerwise/report "

MAX_HISTORY = 256
MAX_MESSAGE = 800


class LayerTiming(Document):
    """Mean seconds per sampled step. A layer that runs on every worker gives the mean over the workers."""

    name: str = Field(max_length=512)
    forward_seconds: NonNegativeFloat = 0
    backward_seconds: NonNegativeFloat = 0
    update_seconds: NonNegativeFloat = 0


class TaskTiming(Document):
    """Mean seconds per sampled step on one task. Busy and waiting times add up to the step's."""

    role: str = Field(max_length=32)
    index: NonNegativeInt
    batch_share: NonNegativeInt = 0
    busy_seconds: NonNegativeFloat = 0
    unattributed_seconds: NonNegativeFloat = 0
    """The part of the busy time that belongs to no layer: the loss, gradient sums and copies."""
    input_wait_seconds: NonNegativeFloat = 0
    peer_wait_seconds: NonNegativeFloat = 0
    link_mbps: NonNegativeFloat | None = None
    """Measured at the start, to the task's best peer."""


class LossPoint(Document):
    step: NonNegativeInt
    loss: float
    validation_loss: float | None = None


class Failure(Document):
    cause: Cause
    message: str = Field(max_length=MAX_MESSAGE)


class Report(Versioned):
    phase: Literal["Starting", "Training", "Validating", "Saving", "Succeeded", "Failed"] = "Starting"
    time: float | None = None
    """When the report was made, in Unix seconds."""
    steps: NonNegativeInt = 0
    """Steps done, those before a resume included."""
    total_steps: NonNegativeInt | None = None
    resumed_from_step: NonNegativeInt = 0
    epoch: NonNegativeInt = 0
    """Epochs completed."""
    loss: float | None = None
    learning_rate: float | None = None
    step_seconds: NonNegativeFloat | None = None
    examples_per_second: NonNegativeFloat | None = None
    """Leaves out start-up, warm-up steps, validation and checkpoints."""
    validation: dict[str, float] = Field(default={}, max_length=64)
    """The latest validation's loss and metrics."""
    validation_lists: dict[str, list[float]] = Field(default={}, max_length=16)
    """Metrics with one value per class or per net."""
    checkpoint_step: NonNegativeInt | None = None
    checkpoint_time: float | None = None
    sampled_steps: NonNegativeInt = 0
    """How many recent samples `layers` and `tasks` are means of. A sample of very short steps covers several."""
    local_cores: float | None = Field(default=None, gt=0)
    """Set when all tasks ran in one process, on this many cores. Their busy times then add up, and none waits for a
    network."""
    lanes: PositiveInt = 1
    """Into how many groups a voted perceptron's nets were divided among the worker's cores."""
    layers: list[LayerTiming] = Field(default=[], max_length=MAX_LAYERS)
    tasks: list[TaskTiming] = Field(default=[], max_length=2048)
    history: list[LossPoint] = Field(default=[], max_length=MAX_HISTORY)
    """The loss curve, thinned evenly."""
    failure: Failure | None = None

    def outcome(self) -> str:
        """JSON that fits a termination message's 4,096 bytes."""
        kept = {"format_version", "phase", "time", "steps", "total_steps", "loss", "examples_per_second", "failure"}
        return self.model_dump_json(include=kept | {"checkpoint_step", "checkpoint_time"}, exclude_none=True)


def tagged_line(document: LayerGraph | Report) -> str:
    """The log line that carries a document to the operator."""
    tag = GRAPH_TAG if isinstance(document, LayerGraph) else REPORT_TAG
    return tag + document.model_dump_json()
