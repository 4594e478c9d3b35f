"""The time of one step.

A step is as long as the longest of a few paths through it: the workers' own work, a micro-batch's trip through the
servers, the gradients' journey, and so on. Each path is linear in a worker's share of the batch, so the best shares
follow exactly, and never falls as a load grows, so a half-made assignment bounds all its completions.

Arrays run over assignments, then micro-batch counts, then groups of equal workers or servers.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerwise.planner import loads as column
from layerwise.planner.choices import Floats, Ints
from layerwise.planner.layout import Layout, Member
from layerwise.planner.loads import FORWARD, INPUT_GRADIENT, UPDATE, WEIGHT_GRADIENT

# Fitted to the runs of benchmarks/plan_accuracy.py.
_STEP_SECONDS = 0.4e-3
_STEP_SECONDS_PER_PEER = 0.4e-3
_MESSAGE_SECONDS = 60e-6
_LATENCY_SECONDS = {False: 0.2e-3, True: 1e-3}
"""By whether the tasks span zones."""
_SAME_NODE_SECONDS_PER_BYTE = 1 / 4e9
_BUCKET_BYTES = 4e6
_INPUT_COPIES = 3
_NEVER_HIDDEN = 0.02
"""No overlap is perfect. This also makes the search prefer less traffic where it would all be hidden."""


def least_seconds(tasks: int) -> float:
    """What a step costs with nothing to do in it: the chief's round trip to each task."""
    return _STEP_SECONDS + _STEP_SECONDS_PER_PEER * (tasks - 1)


class Times(NamedTuple):
    paths: Floats
    """By path, then by a share of 0 and of 1."""
    worker_busy: Floats
    """By a share of 0 and of 1."""
    server_busy: Floats
    server_link: Floats
    """How long the busier direction of each server's link is in use."""
    worker_link: Floats


def _field(members: Sequence[Member], name: str) -> Floats:
    return np.array([getattr(member, name) for member in members], dtype=float)


class Cost:
    def __init__(self, layout: Layout, batch: int, micro_batches: Sequence[int], input_bytes: float) -> None:
        self.layout, self.batch, self.input_bytes = layout, batch, input_bytes
        self.micro_batches = np.array(micro_batches, dtype=float)
        keys = list(zip(layout.workers, layout.worker_budgets, strict=True))
        groups = {key: number for number, key in enumerate(Counter(keys))}
        self.group_of: Ints = np.array([groups[key] for key in keys])
        self.counts = np.bincount(self.group_of).astype(float)
        self.budgets_of = [budgets for _, budgets in groups]
        self._workers = [member for member, _ in groups]
        self.worker_rates = np.array([member.rates for member in self._workers]).T
        self.server_rates = np.array([member.rates for member in layout.servers]).reshape(-1, 4)
        self._read_links()

    def _read_links(self) -> None:
        """Seconds on the network for one byte from, or to, every worker."""
        workers, servers, count = self._workers, self.layout.servers, len(self.layout.workers)
        here = _field(workers, "peers_here")
        links = _field(workers, "link_seconds")
        # Reduce-scatter and all-gather each send every other worker its part.
        self._ring = float(
            (2 / count * (here * (count - here) * links + (here - 1) * _SAME_NODE_SECONDS_PER_BYTE)).max()
        )
        self._gather = float((links * (count - here) / count).max())
        remote = count - _field(servers, "others_here")
        at_server = remote * _field(servers, "peers_here") * _field(servers, "link_seconds")
        self._at_server = at_server + (count - remote) * _SAME_NODE_SECONDS_PER_BYTE
        self._at_worker = here * links * (1 - _field(workers, "others_here") / max(1, len(servers)))
        apart = _field(servers, "peers_here") < len(servers)
        self._across = np.where(apart, _field(servers, "link_seconds"), _SAME_NODE_SECONDS_PER_BYTE)

    def times(self, loads: Floats) -> Times:
        batch, count, layout = self.batch, len(self.layout.workers), self.layout
        micro = self.micro_batches[:, None]
        share = np.array([0.0, 1.0])[:, None, None, None]
        latency = _LATENCY_SECONDS[layout.spans_zones]

        def own(index: int) -> Floats:
            return loads[:, 0, index, None, None]

        def served(index: int) -> Floats:
            return loads[:, None, 1:, index]

        def total(values: Floats) -> Floats:
            return values.sum(axis=-1, keepdims=True)

        def most(values: Floats) -> Floats:
            return values.max(axis=-1, keepdims=True, initial=0)

        # The workers' work.
        work = loads[:, 0, column.WORK].reshape(-1, 4, 4)
        per_row = (work[:, :, :2] @ self.worker_rates[:2]).swapaxes(0, 1)[:, :, None]
        per_pass = (work[:, :, 2:] @ self.worker_rates[2:]).swapaxes(0, 1)[:, :, None]
        wire, byte = _field(self._workers, "wire_seconds"), self.worker_rates[column.PASS_BYTES]
        message = _MESSAGE_SECONDS * _field(self._workers, "message_scale")
        rows = served(column.ROWS_IN) + served(column.ROWS_OUT)
        pushed = served(column.GRADIENTS) + served(column.SPARSE) * batch / count
        reduced = own(column.GRADIENTS) * 2 * (count - 1) / count + own(column.SPARSE) * batch * (count - 1) / count
        buckets = (reduced > 0) * (1 + own(column.GRADIENTS) / _BUCKET_BYTES)
        exchanging = (share * total(rows) * wire + micro * total(served(column.CUTS)) * message) / 2
        forward = share * (per_row[FORWARD] + self.input_bytes * _INPUT_COPIES * byte) + micro * per_pass[FORWARD]
        forward = forward + exchanging
        backward = share * (per_row[INPUT_GRADIENT] + per_row[WEIGHT_GRADIENT]) + exchanging
        backward = backward + micro * (per_pass[INPUT_GRADIENT] + per_pass[WEIGHT_GRADIENT])
        backward = backward + (micro - 1) * (own(column.GRADIENTS) + total(served(column.GRADIENTS))) * 3 * byte
        syncing = (2 * reduced + total(pushed + served(column.PULLED))) * wire + reduced * 3 * byte
        syncing = syncing + (4 * (count - 1) * buckets + total(served(column.MESSAGES))) * message
        updating = batch * per_row[UPDATE] + per_pass[UPDATE]
        worker_busy = forward + backward + syncing + updating

        # The servers' work: the part that the workers wait for, and the part that runs beside their backward pass.
        work = (loads[:, 1:, column.WORK].reshape(len(loads), -1, 4, 4) * self.server_rates[:, None])[:, None]
        by_rows = batch * (work[..., column.MACS] + work[..., column.ROW_BYTES])
        passes = work[..., column.PASS_BYTES] + count * work[..., column.OPERATIONS]
        wire, message = (
            _field(layout.servers, "wire_seconds"),
            _MESSAGE_SECONDS * _field(layout.servers, "message_scale"),
        )
        awaited = (by_rows + micro[..., None] * passes)[..., :WEIGHT_GRADIENT].sum(axis=-1)
        awaited += batch * (rows + served(column.ROWS_ACROSS)) * wire + micro * count * served(column.CUTS) * message
        deferred = (by_rows + work[..., column.PASS_BYTES] + work[..., column.OPERATIONS])[..., WEIGHT_GRADIENT:].sum(
            -1
        )
        deferred += pushed * (count + 1) * (count > 1) * self.server_rates[:, column.PASS_BYTES]
        serving = count * ((pushed + served(column.PULLED)) * wire + served(column.MESSAGES) * message)
        server_busy = awaited + deferred + serving

        # The network.
        def fetching(sizes: Floats) -> Floats:
            return np.maximum(most(sizes * self._at_server), total(sizes) * self._at_worker.max())

        at_server = self._at_server / count * batch
        # A worker whose own link is the narrower one waits longer, in proportion to its share.
        narrower = np.maximum(0, self._at_worker - self._at_server[:, None])
        ways = [
            total(served(way) * at_server) + share * (served(way) @ narrower)
            for way in (column.ROWS_IN, column.ROWS_OUT)
        ]
        across = total(served(column.ROWS_ACROSS) * self._across) * batch / 2
        travel = ways[0] + ways[1] + across
        trip = (travel + total(awaited)) / micro + total(served(column.CUTS)) * latency / 2
        pull, first_pull = fetching(served(column.PULLED)), fetching(served(column.FIRST_PULLED))
        gathered = own(column.SPARSE) * batch * self._gather
        ring = own(column.GRADIENTS) * self._ring + gathered
        push = np.maximum(most(pushed * self._at_server), total(pushed) * self._at_worker.max() + ring)
        last_push = fetching(served(column.FIRST_GRADIENTS) + served(column.SPARSE) * batch / count)
        last_push = last_push + own(column.FIRST_GRADIENTS) * self._ring + gathered
        closing = latency * ((reduced > 0) + (total(pushed) > 0)) * 2 + updating
        tail = last_push + closing

        computing = first_pull + syncing + tail
        later = (micro - 1) / micro
        ends = computing + (forward + backward) / micro + trip
        paths = [
            computing + forward + backward,
            computing + forward / micro + trip + backward,
            computing + forward + trip + backward / micro,
            ends + later * most(awaited),
            ends + later * ways[0],
            ends + later * ways[1],
            first_pull + forward + trip + later * backward + push + closing,
            pull + trip + later * backward + push + closing,
            pull + trip + backward + tail,
            (forward + ways[0]) / micro + most(server_busy),
            forward + (ways[0] + total(awaited)) / micro + most(deferred),
        ]
        if layout.shared_cores:
            mean = worker_busy[0] + (worker_busy[1] - worker_busy[0]) * batch / count
            paths.append(mean + total(server_busy) / max(1, len(layout.servers)) + 0 * share)
        fixed = least_seconds(count + len(layout.servers))
        fixed += _NEVER_HIDDEN * (travel + pull + push + total(server_busy))
        stacked = np.empty((len(paths), *worker_busy.shape))
        for target, path in zip(stacked, paths, strict=True):
            np.add(path, fixed, out=target)

        toward, away = (served(way) * at_server for way in (column.ROWS_IN, column.ROWS_OUT))
        server_link = np.maximum(toward + pushed * self._at_server, away + served(column.PULLED) * self._at_server)
        server_link = server_link + served(column.ROWS_ACROSS) * self._across * batch / 2
        worker_link = ring + total(pushed + served(column.ROWS_IN) * batch / count) * self._at_worker.max()
        return Times(stacked, worker_busy, server_busy, server_link, worker_link)
