"""The parts of the spec that only the operator acts on: pods and run policy."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from layerwise.api.base import Spec


class RoleSpec(Spec):
    replicas: int | None = Field(default=None, ge=0, le=1024)
    """The number of pods. For a `model`, the planner chooses when it is left out."""
    template: dict[str, Any] | None = None
    """A pod template. The main container is the one named `tensorflow`, or else the first."""
    restart_policy: Literal["Always", "OnFailure", "Never", "ExitCode"] | None = None
    """For a `program`: which exits of this role are retried."""


class ProgramSpec(Spec):
    success_policy: Literal["Default", "AllWorkers"] = "Default"
    """Without a chief, whether worker 0 or all workers must succeed."""
    chief_type: Literal["chief", "master"] = "chief"
    """The chief's name in `TF_CONFIG`."""


class RunPolicy(Spec):
    backoff_limit: NonNegativeInt = 3
    """Retries after failures that are the job's own."""
    active_deadline_seconds: PositiveInt | None = None
    """The job fails once it has been active this long."""
    ttl_seconds_after_finished: NonNegativeInt | None = None
    """The job is deleted this long after it ends."""
    suspend: bool = False
    """True saves a checkpoint and removes the pods; false resumes."""
    clean_pod_policy: Literal["Running", "All", "None"] = "Running"
    """Which pods are deleted when the job ends."""
