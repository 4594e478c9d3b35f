"""The failures that users see as one message. Anything else is a bug and keeps its traceback."""

from typing import ClassVar, Literal

Cause = Literal["BadInput", "Diverged", "TaskLost", "Interrupted", "Error"]


class LayerwiseError(Exception):
    """The run failed for a known reason."""

    exit_code: ClassVar[int] = 1
    cause: ClassVar[Cause] = "Error"


class InputError(LayerwiseError):
    """The manifest, the model, the data or an argument is wrong. Trying again cannot help."""

    exit_code = 2
    cause = "BadInput"


class DivergedError(LayerwiseError):
    """The loss stopped being finite."""

    cause = "Diverged"


class TaskLostError(LayerwiseError):
    """A worker or server died or stopped answering."""

    cause = "TaskLost"


class InterruptedRunError(LayerwiseError):
    """A task was asked to stop before training finished."""

    cause = "Interrupted"
