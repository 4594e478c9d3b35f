"""Run, success and scheduling policies."""

from typing import Any

from layerwise.api.errors import InputError
from layerwise.convert.fields import Fields

# A TFJob without a backoffLimit retries for ever. Kubernetes writes that as the largest int32.
NO_LIMIT = 2**31 - 1

_RUN_POLICY = ("cleanPodPolicy", "backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished", "suspend")
_OWN_CONTROLLER = "kubeflow.org/training-operator"


def convert_run_policy(spec: Fields, roles: dict[str, dict[str, Any]], queued: bool) -> dict[str, Any]:
    """Reads `spec.runPolicy`, and the same fields where older versions have them, directly under `spec`."""
    nested = spec.child("runPolicy")
    policy = {}
    for name in _RUN_POLICY:
        inner, outer = nested.take(name), spec.take(name)
        if None not in (inner, outer) and inner != outer:
            raise InputError(f"spec.{name} is {outer} but spec.runPolicy.{name} is {inner}; keep one")
        if (value := outer if inner is None else inner) not in (None, ""):
            policy[name] = value
    if (ttl := spec.take("ttlSecondsAfterFinishing")) is not None:
        policy.setdefault("ttlSecondsAfterFinished", ttl)
    if "backoffLimit" not in policy and any(role["restartPolicy"] != "Never" for role in roles.values()):
        policy["backoffLimit"] = NO_LIMIT
    if queued and policy.pop("suspend", False):
        spec.ledger.note(nested.path_of("suspend"), "left out, since Kueue holds back the pods, not the job")
    if (manager := nested.take("managedBy")) not in (None, _OWN_CONTROLLER):
        spec.ledger.refuse(nested.path_of("managedBy"), f"{manager} cannot run a TrainingJob")
    for holder in (nested, spec):
        _apply_scheduling_policy(holder.child("schedulingPolicy"), roles)
    _set_on_pods(roles, "schedulerName", spec.take("schedulerName"))
    nested.refuse_rest()
    return policy


def convert_program(spec: Fields, roles: dict[str, dict[str, Any]]) -> dict[str, Any]:
    program = {}
    if success_policy := spec.take("successPolicy"):
        program["successPolicy"] = success_policy
    if "master" in roles:
        program["chiefType"] = "master"

    termination = spec.child("terminationPolicy")
    chief = termination.child("chief")
    name, index = chief.take("replicaName"), chief.take("replicaIndex")
    decider = next((role for role in ("chief", "master") if role in roles), "worker")
    if name and (str(name).lower(), index or 0) != (decider, 0):
        spec.ledger.refuse(termination.path, f"this job would end with {decider} 0, not with {name} {index or 0}")
    chief.refuse_rest()
    termination.refuse_rest()
    return program


def _apply_scheduling_policy(policy: Fields, roles: dict[str, dict[str, Any]]) -> None:
    if priority_class := policy.take("priorityClass"):
        _set_on_pods(roles, "priorityClassName", priority_class)
        policy.ledger.note(policy.path_of("priorityClass"), "became priorityClassName on the pods that had none")
    gang = "Layerwise makes no PodGroup; for all-or-nothing admission, use a Kueue queue label"
    policy.refuse_rest(dict.fromkeys(("minAvailable", "minResources", "queue", "scheduleTimeoutSeconds"), gang))


def _set_on_pods(roles: dict[str, dict[str, Any]], field: str, value: object) -> None:
    if value:
        for role in roles.values():
            role["template"]["spec"].setdefault(field, value)
