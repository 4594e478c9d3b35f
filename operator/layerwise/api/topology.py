"""`TF_CONFIG`: the tasks of a job, and which of them this process is."""

import os
from typing import Self

from pydantic import NonNegativeInt, model_validator

from layerwise.api.base import Document, Role
from layerwise.api.errors import InputError


class OwnTask(Document):
    type: Role
    index: NonNegativeInt = 0


class Topology(Document):
    cluster: dict[Role, list[str]]
    task: OwnTask

    @model_validator(mode="after")
    def _lists_own_task(self) -> Self:
        if self.task.index >= len(self.cluster.get(self.task.type, [])):
            raise ValueError(f"the cluster has no {self.task.type} {self.task.index}")
        return self

    @classmethod
    def from_environment(cls) -> Self:
        if "TF_CONFIG" not in os.environ:
            raise InputError("TF_CONFIG is not set; it names the task to run. `layerwise run` needs none")
        return cls.parse(os.environ["TF_CONFIG"], "TF_CONFIG")
