"""`status` of a TrainingJob, written by the operator."""

from typing import Literal

from layerwise.api.base import Document

State = Literal["Inspecting", "Pending", "Running", "Restarting", "Suspended", "Succeeded", "Failed"]


class Condition(Document):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str = ""
    last_transition_time: str
    observed_generation: int | None = None


class JobStatus(Document):
    state: State | None = None
    """Where the job is in its life."""
    message: str | None = None
    """Why the job waits, restarts or failed."""
    conditions: list[Condition] = []
    """Created, Running, Restarting, Suspended, Succeeded and Failed."""
    step: int | None = None
    """Steps done."""
    total_steps: int | None = None
    """Steps to do."""
    loss: float | None = None
    """The latest training loss."""
    examples_per_second: float | None = None
    """The training rate."""
    restarts: int = 0
    """Restarts for any cause."""
    start_time: str | None = None
    """When the job last became active."""
    completion_time: str | None = None
    """When the job ended."""
