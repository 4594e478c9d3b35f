"""Which pods go when a job ends, and in what order pods go when it restarts."""

from collections.abc import Collection
from typing import Literal

from layerwise.api.lifecycle import RunPolicy
from layerwise.api.names import INSPECT_ROLE
from layerwise.controller.observe.pod import Pod

SHORT_GRACE_SECONDS = 2


def fate(policy: RunPolicy, pod: Pod, *, is_program: bool) -> Literal["Keep", "StopSidecars", "Delete"]:
    if policy.clean_pod_policy == "None":
        return "Keep"
    worth_reading = pod.exit is not None and (is_program or pod.role in ("chief", INSPECT_ROLE) or pod.failed)
    if policy.clean_pod_policy == "All" or not worth_reading:
        return "Delete"
    return "StopSidecars" if pod.lingers else "Keep"


def removals(pods: Collection[Pod], *, is_program: bool, can_save: bool) -> list[tuple[Pod, int | None]]:
    """The pods to delete now, each with its grace period, or None for the pod's own.

    A model's chief goes first, because it needs the others for its last checkpoint. They then have nothing to save.
    """
    if is_program:
        return [(pod, None) for pod in pods]
    saving = [pod for pod in pods if can_save and pod.knows_plan and pod.started and not pod.exit]
    return [(pod, None) for pod in saving] or [(pod, SHORT_GRACE_SECONDS) for pod in pods]
