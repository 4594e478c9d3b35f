"""Reading YAML as kubectl would."""

import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from layerwise.api.errors import InputError
from layerwise.api.job import TrainingJob


def read_objects(path: Path) -> list[dict[str, Any]]:
    """Every object in a YAML or JSON file (`-` is standard input), with lists flattened."""
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        documents = [document for document in YAML(typ="safe").load_all(content) if document is not None]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    objects = []
    for document in documents:
        is_list = isinstance(document, dict) and str(document.get("kind")).endswith("List")
        objects += (document.get("items") or []) if is_list else [document]
    if not all(isinstance(item, dict) for item in objects):
        raise InputError(f"{path}: expected Kubernetes objects, each with apiVersion and kind")
    return objects


def read_job(path: Path) -> TrainingJob:
    """The one TrainingJob in a manifest, which may hold other objects too."""
    objects = read_objects(path)
    jobs = [item for item in objects if item.get("kind") == "TrainingJob"]
    if len(jobs) != 1:
        kinds = ", ".join(str(item.get("kind")) for item in objects) or "nothing"
        raise InputError(f"{path}: expected one object of kind TrainingJob, found {kinds}")
    return TrainingJob.parse(jobs[0], str(path))
