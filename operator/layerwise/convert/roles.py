"""Replica specs: a map by role, or before v1alpha2 a list."""

from typing import Any

from layerwise.api.base import PORT
from layerwise.api.errors import InputError
from layerwise.api.lifecycle import main_container
from layerwise.convert.fields import Fields, as_mapping
from layerwise.convert.template import PORT_NAME, convert_template

ROLE_FIELDS = {
    "chief": "chief",
    "master": "chief",
    "worker": "workers",
    "ps": "parameterServers",
    "evaluator": "evaluator",
}


def convert_roles(spec: Fields, job_name: str) -> dict[str, dict[str, Any]]:
    """Role specs by the role's name in TF_CONFIG."""
    value = spec.take("tfReplicaSpecs", "tfReplicaSpec", "replicaSpecs")
    if not value:
        raise InputError("spec.tfReplicaSpecs is missing or empty")
    listed = isinstance(value, list)
    path = spec.path_of("replicaSpecs" if listed else "tfReplicaSpecs")
    roles: dict[str, dict[str, Any]] = {}
    for key, item in enumerate(value) if listed else as_mapping(value, path).items():
        source = Fields(item, f"{path}[{key}]" if listed else f"{path}.{key}", spec.ledger)
        role = str((source.take("tfReplicaType") or "master") if listed else key).lower()
        if role not in ROLE_FIELDS:
            spec.ledger.refuse(source.path, "the roles are Chief, Master, Worker, PS and Evaluator")
            continue
        if twin := next((other for other in roles if ROLE_FIELDS[other] == ROLE_FIELDS[role]), None):
            raise InputError(f"{source.path}: the job already has a {twin}")
        roles[role] = _convert_role(source, job_name, listed)
    return roles


def _convert_role(source: Fields, job_name: str, listed: bool) -> dict[str, Any]:
    template = convert_template(source.child("template"), job_name)
    pod_policy = template["spec"].pop("restartPolicy", None)
    policy = source.take("restartPolicy") or (listed and pod_policy) or "Never"
    if pod_policy and pod_policy != policy:
        source.ledger.note(
            source.path_of("template.spec.restartPolicy"),
            f"left out {pod_policy}, since a TFJob overrides it with the role's restartPolicy, here {policy}",
        )
    if (port := source.take("tfPort")) not in (None, PORT):
        container = main_container(template)
        container["ports"] = [*container.get("ports", []), {"name": PORT_NAME, "containerPort": port}]
    replicas = source.take("replicas")
    source.refuse_rest()
    return {"replicas": 1 if replicas is None else replicas, "restartPolicy": policy, "template": template}
