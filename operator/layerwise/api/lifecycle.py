"""The parts of the spec that only the operator acts on: pods and run policy."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from layerwise.api.base import Document, Spec
from layerwise.api.errors import InputError
from layerwise.api.names import MAIN_CONTAINER

if TYPE_CHECKING:
    from layerwise.api.job import JobSpec

_MOST_SECONDS = 2**31 - 1


class _Named(Document):
    name: str


class _Mount(Document):
    mount_path: str


class _Resources(Document):
    requests: dict[str, str | float] | None = None
    limits: dict[str, str | float] | None = None


class _Container(Document):
    name: str | None = None
    env: list[_Named] | None = None
    ports: list[dict[str, Any]] | None = None
    volume_mounts: list[_Mount] | None = None
    resources: _Resources | None = None
    security_context: dict[str, Any] | None = None


class _Required(Document):
    node_selector_terms: list[dict[str, list[dict[str, Any]] | None]]


class _NodeAffinity(Document):
    required_during_scheduling_ignored_during_execution: _Required | None = None
    preferred_during_scheduling_ignored_during_execution: list[dict[str, Any]] | None = None


class _Affinity(Document):
    node_affinity: _NodeAffinity | None = None


class _PodSpec(Document):
    containers: list[_Container] | None = None
    init_containers: list[_Container] | None = None
    volumes: list[_Named] | None = None
    tolerations: list[dict[str, Any]] | None = None
    node_selector: dict[str, str] | None = None
    affinity: _Affinity | None = None


class _PodMetadata(Document):
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class TemplateShape(Spec):
    """The parts of a pod template that Layerwise reads. The API server checks the rest when the pod is created."""

    metadata: _PodMetadata | None = None
    spec: _PodSpec | None = None


def main_container(template: dict[str, Any] | None) -> dict[str, Any]:
    """The container whose exit decides a task's outcome. Empty if the template has none."""
    containers: list[dict[str, Any]] = ((template or {}).get("spec") or {}).get("containers") or [{}]
    return next((container for container in containers if container.get("name") == MAIN_CONTAINER), containers[0])


class RoleSpec(Spec):
    replicas: int | None = Field(default=None, ge=0, le=1024)
    """The number of pods. When it is left out, the planner chooses for a `model`, and a `program` gets one."""
    template: dict[str, Any] | None = None
    """A pod template. The main container is the one named `tensorflow`, or else the first."""
    restart_policy: Literal["Always", "OnFailure", "Never", "ExitCode"] | None = None
    """For a `program`: which failures of this role are retried. `OnFailure`, the default, and `Always` retry all,
    `Never` none, and `ExitCode` those with a code of 128 or more."""

    @field_validator("template")
    @classmethod
    def _is_a_pod_template(cls, template: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            TemplateShape.parse(template or {}, "not a pod template")
        except InputError as error:
            raise ValueError(str(error)) from None
        return template


class ProgramSpec(Spec):
    success_policy: Literal["Default", "AllWorkers"] = "Default"
    """Without a chief, whether worker 0 or all workers must succeed."""
    chief_type: Literal["chief", "master"] = "chief"
    """The chief's name in `TF_CONFIG`."""


class RunPolicy(Spec):
    backoff_limit: int = Field(default=3, ge=0, le=2**31 - 1)
    """Retries after failures that are the job's own. Evictions, preemptions and lost nodes spend none."""
    active_deadline_seconds: int | None = Field(default=None, ge=1, le=_MOST_SECONDS)
    """The job fails once it has been active this long. Resuming starts the count again."""
    startup_deadline_seconds: int = Field(default=3600, ge=0, le=_MOST_SECONDS)
    """The job fails if its pods have had their nodes this long and training has not begun. Zero waits for ever."""
    stall_timeout_seconds: int | None = Field(default=None, ge=0, le=_MOST_SECONDS)
    """The job restarts, and spends a retry, after this long without progress. Zero waits for ever.
    Defaults to 1800 for a `model`, and to zero for a `program`."""
    ttl_seconds_after_finished: int | None = Field(default=None, ge=0, le=_MOST_SECONDS)
    """The job is deleted this long after it ends."""
    suspend: bool = False
    """True saves a checkpoint and removes the pods; false resumes."""
    clean_pod_policy: Literal["Running", "All", "None"] = "Running"
    """Which pods are deleted when the job ends. `Running` keeps the logs of the chief and of pods that failed,
    and of every pod of a `program` that has ended."""


def check_roles(spec: "JobSpec") -> None:
    """Raise ValueError for roles and fields that make no sense together."""
    fields = {
        "chief": spec.chief,
        "workers": spec.workers,
        "parameterServers": spec.parameter_servers,
        "evaluator": spec.evaluator,
    }
    roles = {name: role for name, role in fields.items() if role is not None}
    if spec.chief and (spec.chief.replicas or 0) > 1:
        raise ValueError(f"chief.replicas is {spec.chief.replicas}, but a job has at most one chief")
    if spec.program is None:
        _check_model_roles(roles)
    else:
        _check_program(spec, {name: role for name, role in roles.items() if role.replicas != 0})


def _check_model_roles(roles: dict[str, RoleSpec]) -> None:
    if "evaluator" in roles:
        raise ValueError("evaluator is only for a program; a model is validated by its workers")
    for name, role in roles.items():
        if role.restart_policy is not None:
            raise ValueError(f"{name}.restartPolicy is only for a program; use runPolicy.backoffLimit")
        if role.replicas == 0 and name != "parameterServers":
            raise ValueError(f"{name}.replicas is 0, but a model needs at least 1")


def _check_program(spec: "JobSpec", roles: dict[str, RoleSpec]) -> None:
    for field in ("data", "training", "placement", "output"):
        value = getattr(spec, field)
        if value is not None and value.model_dump(exclude_defaults=True):
            raise ValueError(f"{field} is only for a model; a program sees to that itself")
    if "chief" not in roles and "workers" not in roles:
        raise ValueError("a program needs a chief or at least one worker")
    for name, role in roles.items():
        if not (spec.image or main_container(role.template).get("image")):
            raise ValueError(f"{name} has no image; give one in its template's container, or in spec.image")
