"""Inspecting a manifest's model, and the table of its layers."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rich.bar import Bar
from rich.table import Column, Table

from layerwise.api.errors import InputError
from layerwise.api.graph import Layer, LayerGraph
from layerwise.api.job import JobSpec, TrainingJob
from layerwise.api.manifest import read_job
from layerwise.cli.text import plain

if TYPE_CHECKING:
    from layerwise_trainer.workload import Workload

# A local run gives each task one of these, and shares them out when there are more tasks.
_LOGICAL_DEVICES = 9


class Inspected(NamedTuple):
    job: TrainingJob
    workload: "Workload"
    graph: LayerGraph


def read_model_job(path: Path) -> TrainingJob:
    job = read_job(path)
    if job.spec.model is None:
        raise InputError(f"{path}: this job runs its own program, so only the operator can run it")
    return job


def inspect_job(path: Path, trains_here: bool = False) -> Inspected:
    """`trains_here` says that this process goes on to train, with a plan for this machine."""
    from layerwise_trainer.runtime import load_tensorflow

    job = read_model_job(path)
    load_tensorflow(logical_devices=_LOGICAL_DEVICES)
    from layerwise_trainer.ensemble.lanes import open_lanes
    from layerwise_trainer.inspection.graph import inspect_workload
    from layerwise_trainer.loading import load_workload

    if trains_here and _needs_one_task(job.spec):
        open_lanes(job.spec)
    with redirect_stdout(sys.stderr):  # what the user's code prints must not spoil the JSON
        workload = load_workload(job, path.parent)
        return Inspected(job, workload, inspect_workload(workload))


def _needs_one_task(spec: JobSpec) -> bool:
    """Whether nothing asks for a second worker or a server. On one machine the planner adds neither."""
    workers, servers = ((role and role.replicas) or 0 for role in (spec.workers, spec.parameter_servers))
    modes = {spec.placement.strategy, *(override.mode for override in spec.placement.overrides)}
    return workers <= 1 and not servers and modes <= {"Auto", "AllReduce"}


def graph_table(graph: LayerGraph) -> Table:
    def figure(heading: str, total: int | None = None) -> Column:
        return Column(heading, footer="" if total is None else f"{total:,}", justify="right", no_wrap=True)

    def bar(layer: Layer, size: Callable[[Layer], int], colour: str) -> Bar:
        return Bar(max(1, *map(size, graph.layers)), 0, size(layer), color=colour)

    table = Table(
        Column("Layer", footer="total", overflow="fold", min_width=min(24, max(len(x.name) for x in graph.layers))),
        Column("Output", no_wrap=True),
        figure("Parameters", graph.parameters),
        Column(max_width=20, ratio=1),
        figure("MACs", sum(layer.forward_macs for layer in graph.layers)),
        Column(max_width=20, ratio=1),
        figure("Bytes in"),
        figure("Bytes out"),
        box=None,
        padding=(0, 1, 0, 0),
        show_footer=True,
        caption="MACs (multiply-accumulates) and bytes are for one example's forward pass.",
        caption_justify="left",
    )
    for layer in graph.layers:
        table.add_row(
            plain(layer.name),
            "x".join("?" if length is None else str(length) for length in layer.output_shape),
            f"{layer.parameters:,}" if layer.parameters else "",
            bar(layer, lambda each: each.parameters, "cyan"),
            f"{layer.forward_macs:,}" if layer.forward_macs else "",
            bar(layer, lambda each: each.forward_macs, "magenta"),
            f"{layer.input_bytes:,}",
            f"{layer.output_bytes:,}",
        )
    return table
