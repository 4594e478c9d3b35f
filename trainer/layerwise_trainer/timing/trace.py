"""Profiling this process, and reducing a profile to seconds per operation."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

# These only hand work on or wait for it; what they enclose has events of its own.
_NOT_WORK: tuple[str, ...] = (
    "_Send",
    "_Recv",
    "_HostSend",
    "_HostRecv",
    "Queue",
    "PartitionedCall",
    "StatefulPartitionedCall",
)
_NOT_WORK += ("While", "StatelessWhile", "If", "StatelessIf", "IteratorGetNext")

COMPILED = "XlaModule"
"""The type of an OperationTime that is for a function which XLA compiled, and has XLA's name for that."""


class OperationTime(NamedTuple):
    name: str
    type: str
    seconds: float


class _Span(NamedTuple):
    label: str
    start_ps: int
    stop_ps: int


class Recorder:
    """Profiles every operation that this process runs, from its creation until `stop`."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="layerwise-profile-")
        tf.profiler.experimental.start(self._folder.name)

    def stop(self, named: str = "") -> list[OperationTime]:
        with self._folder:
            tf.profiler.experimental.stop()
            return [
                time for path in Path(self._folder.name).rglob("*.xplane.pb") for time in read(path.read_bytes(), named)
            ]


def read(xspace: bytes, named: str = "") -> list[OperationTime]:
    """Seconds for each operation with `named` in its name.

    Operations that overlap share the time, so the sum is the time that the task was busy.
    """
    planes = xplane_pb2.XSpace.FromString(xspace).planes
    kernels = [span for plane in planes if plane.name.startswith("/device:GPU") for span in _kernel_spans(plane)]
    # The host's event for an operation on a GPU times only its launch.
    launched = {span.label for span in kernels}
    on_host = [span for plane in planes if plane.name == "/host:CPU" for span in _host_spans(plane)]
    spans = kernels + [span for span in on_host if span.label not in launched]
    compiled = [span for plane in planes if plane.name == "/host:CPU" for span in _compiled_spans(plane)]
    seconds = _share([span for span in spans if named in span.label] + compiled)
    return [OperationTime(label.rpartition(":")[0], label.rpartition(":")[2], time) for label, time in seconds.items()]


def _span(label: str, line: Any, event: Any) -> _Span:
    start = line.timestamp_ns * 1000 + event.offset_ps
    return _Span(label, start, start + event.duration_ps)


def _host_spans(plane: Any) -> Iterator[_Span]:
    # An operation's event is named "name:type", and displayed as its type.
    labels = {
        key: about.name
        for key, about in plane.event_metadata.items()
        if about.display_name
        and about.name.endswith(f":{about.display_name}")
        and "::" not in about.name
        and not about.display_name.startswith(_NOT_WORK)
    }
    for line in plane.lines:
        yield from (
            _span(labels[event.metadata_id], line, event) for event in line.events if event.metadata_id in labels
        )


def _compiled_spans(plane: Any) -> Iterator[_Span]:
    """A call of XLA on a CPU has no event with the operation's name. Those of its parts name the function."""
    runs = {key for key, about in plane.event_metadata.items() if about.name.startswith("CpuExecutable::Execute")}
    for line in plane.lines if runs else ():
        run = None
        for event in line.events:
            if event.metadata_id in runs:
                run = event
            elif run and (module := _stat(plane, event, "hlo_module")):
                yield _span(f"{module}:{COMPILED}", line, run)
                run = None


def _kernel_spans(plane: Any) -> Iterator[_Span]:
    for line in plane.lines:
        if line.name.startswith("Stream"):  # the other lines are derived from these
            for event in line.events:
                if label := _stat(plane, event, "tf_op"):
                    yield _span(label if ":" in label else f"{label}:", line, event)


def _stat(plane: Any, event: Any, name: str) -> str | None:
    found = (stat for stat in event.stats if plane.stat_metadata[stat.metadata_id].name == name)
    return next((stat.str_value or plane.stat_metadata[stat.ref_value].name for stat in found), None)


def _share(spans: list[_Span]) -> dict[str, float]:
    edges = [(span.start_ps, 1, span.label) for span in spans] + [(span.stop_ps, -1, span.label) for span in spans]
    seconds: dict[str, float] = defaultdict(float)
    # `clock` advances by what one running operation is owed, so a span is owed the difference of two readings.
    clock, running, previous = 0.0, 0, 0
    for moment, change, label in sorted(edges, key=lambda edge: edge[0]):
        clock += (moment - previous) / running / 1e12 if running else 0
        seconds[label] -= change * clock
        running, previous = running + change, moment
    return {label: max(time, 0.0) for label, time in seconds.items()}
