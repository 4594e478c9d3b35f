"""A Plan in the engine's terms: devices, and which of them computes each layer and holds each weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerwise.api.base import Role
from layerwise.api.errors import InputError
from layerwise.api.plan import Plan
from layerwise_trainer.inspection.units import Unit

Site = int
"""A server's index, or one of the two below."""
WORKERS: Site = -1
CHIEF: Site = -2


class Member(NamedTuple):
    """A task and its devices."""

    role: Role
    number: int
    cpu: str
    device: str
    """Where it computes: its GPU, if the plan gives it one."""

    def __str__(self) -> str:
        return f"{self.role} {self.number}"


@dataclass(frozen=True)
class Layout:
    chief: Member
    workers: list[Member]
    servers: list[Member]
    shares: list[int]
    micro_batches: int
    unit_sites: list[Site]
    """Where each unit is computed."""
    weight_sites: dict[int, Site]
    """Where each weight lives, by position in `model.weights`."""

    def member(self, site: Site, worker: int) -> Member:
        """The task that stands at `site`, for one worker's share of the batch."""
        return self.workers[worker] if site == WORKERS else self.chief if site == CHIEF else self.servers[site]

    def members(self, site: Site) -> list[Member]:
        return self.workers if site == WORKERS else [self.member(site, 0)]


def lay_out(plan: Plan, units: Sequence[Unit], members: Sequence[Member]) -> Layout:
    chief, workers, servers = ([m for m in members if m.role == role] for role in ("chief", "worker", "ps"))
    placements = {layer.name: layer for layer in plan.layers}
    if unknown := placements.keys() - {unit.name for unit in units}:
        raise InputError(f"the plan is for another model: this one has no layer {min(unknown)!r}")
    unit_sites: list[Site] = []
    weight_sites: dict[int, Site] = {}
    for unit in units:
        placement = placements.get(unit.name)
        if placement is None and unit.weights:
            raise InputError(f"the plan is for another model: it does not place layer {unit.name!r}")
        site = WORKERS
        if placement and (placement.mode == "Hosted" or (placement.mode == "ParameterServer" and unit.weights)):
            site = placement.server or 0
            if site >= len(servers):
                raise InputError(f"the plan puts layer {unit.name!r} on ps {site}, and has no such task")
        unit_sites.append(site if placement and placement.mode == "Hosted" else WORKERS)
        weight_sites |= dict.fromkeys(unit.weights, site)
    shares = [task.batch_share for task in plan.tasks_of("worker")]
    if not shares or not all(shares):
        raise InputError("the plan needs at least one worker, and a batchShare of at least 1 for each")
    return Layout(chief[0], workers, servers, shares, plan.micro_batches, unit_sites, weight_sites)
