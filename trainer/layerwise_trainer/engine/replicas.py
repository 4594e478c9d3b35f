"""Calling a program's stages for every worker and micro-batch, and adding up what they give."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import tensorflow as tf

from layerwise_trainer.engine.cutting import Joint
from layerwise_trainer.engine.layout import WORKERS, Layout, Member, Site
from layerwise_trainer.engine.schedule import divide
from layerwise_trainer.engine.stages import Bundle, Program, Stage
from layerwise_trainer.engine.state import State
from layerwise_trainer.inspection.units import read_mark, scope

# A smaller slice of an all-reduce is not worth its two messages.
_LEAST_SLICE = 1 << 14

Results = dict[Member, dict[str, tf.Tensor]]


class Replicas:
    """One step's forward and backward passes. TensorFlow sends each tensor to the devices that use it."""

    def __init__(
        self, program: Program, layout: Layout, state: State, feeds: Sequence[Sequence[tf.Tensor]], loss_scale: Any
    ) -> None:
        self._program, self._layout, self._state = program, layout, state
        template = program.template
        self._workers, self._micro_batches = range(len(layout.workers)), range(layout.micro_batches)
        self._positions = {tensor.name: position for position, tensor in enumerate(template.weights)}
        self._captured = {inner.name: outer for outer, inner in template.graph.captures}
        self._reads: dict[tuple[Member, int], tf.Tensor] = {}
        self._latest: dict[Member, dict[int, tf.Operation]] = defaultdict(dict)
        self._values: dict[tuple[int, int], dict[str, tf.Tensor]] = {}
        for worker, feed in enumerate(feeds):
            remaining = iter(feed)
            for micro in self._micro_batches:
                self._values[worker, micro] = {tensor.name: next(remaining) for tensor in template.feed}
                if template.loss_scale is not None:
                    self._values[worker, micro][template.loss_scale.name] = loss_scale
        self._run()

    def _run(self) -> None:
        parts: list[Stage | Joint] = [*self._program.stages, *self._program.cut.joints]
        for _, turn in groupby(sorted(parts, key=lambda part: part.place), key=lambda part: part.place.turn):
            in_turn = list(turn)
            for micro in self._micro_batches:
                for part in in_turn:
                    if isinstance(part, Stage):
                        for worker in self._workers:
                            self._run_stage(part, worker, micro)
                    else:
                        getattr(self, f"_run_{part.kind}")(part, micro)

    def _run_stage(self, stage: Stage, worker: int, micro: int) -> None:
        member = self._layout.member(stage.place.site, worker)
        arguments = [self._value(tensor, worker, micro) for tensor in stage.inputs]
        # A worker finishes one stage before it starts the next, so that the first micro-batch leaves early.
        earlier = list(self._latest[member].values()) if stage.place.site == WORKERS else []
        with tf.device(member.device), tf.control_dependencies(earlier):
            results = stage.call(arguments)
        self._latest[member][0 if stage.place.site == WORKERS else worker + micro * len(self._workers)] = results[0].op
        self._values[worker, micro].update(zip(stage.outputs, results, strict=True))

    def _run_lookup(self, joint: Joint, micro: int) -> None:
        table, indices = joint.operation.inputs[:2]
        position = self._positions[table.name]
        for worker in self._workers:
            holder = self._layout.member(self._layout.weight_sites[position], worker)
            with tf.device(holder.device), _named_as(joint.operation):
                rows = self._state.variable(holder, position).sparse_read(self._value(indices, worker, micro))
            self._values[worker, micro][joint.operation.outputs[0].name] = rows

    def _run_product(self, joint: Joint, micro: int) -> None:
        left, weight = joint.operation.inputs
        blocks = [self._value(left, worker, micro) for worker in self._workers]
        right = self._value(weight, 0, micro)
        with tf.device(self._layout.servers[joint.place.site].device), _named_as(joint.operation):
            product = tf.matmul(tf.concat(blocks, 0), right, transpose_b=joint.operation.get_attr("transpose_b"))
            parts = tf.split(product, tf.stack([tf.shape(block)[0] for block in blocks]))
        for worker, part in enumerate(parts):
            self._values[worker, micro][joint.operation.outputs[0].name] = part

    def _run_sum(self, joint: Joint, micro: int) -> None:
        if micro == 0:
            total = self.total(joint.operation.inputs[0], self._layout.member(joint.place.site, 0).device)
            for values in self._values.values():
                values[joint.operation.outputs[0].name] = total

    def _value(self, tensor: tf.Tensor, worker: int, micro: int) -> tf.Tensor:
        if (position := self._positions.get(tensor.name)) is not None:
            holder = self._layout.member(self._layout.weight_sites[position], worker)
            if (holder, position) not in self._reads:
                variable = self._state.variable(holder, position)
                with tf.device(holder.device):
                    self._reads[holder, position] = tf.raw_ops.ReadVariableOp(
                        resource=variable.handle, dtype=variable.dtype
                    )
            return self._reads[holder, position]
        if tensor.name in self._captured:
            return self._captured[tensor.name]
        return self._values[worker, micro][tensor.name]

    def _each(self, name: str) -> list[tf.Tensor]:
        return [values[name] for values in self._values.values()]

    def _partial_sums(self, name: str, site: Site) -> list[tf.Tensor]:
        """One sum on each task that made the tensor, so that a task sends once however many replicas it ran."""
        made: dict[Member, list[tf.Tensor]] = defaultdict(list)
        for (worker, _), values in self._values.items():
            made[self._layout.member(site, worker)].append(values[name])
        return [_add(tensors, member.device) for member, tensors in made.items()]

    def total(self, tensor: tf.Tensor, device: str) -> tf.Tensor:
        """The sum of one of the template's tensors over the whole step."""
        return _add(self._partial_sums(tensor.name, self._program.cut.places[tensor.op.name].site), device)

    def gradients_and_changes(self) -> dict[Member, tuple[dict[int, Any], dict[int, tf.Tensor]]]:
        """For each task that holds weights: the step's gradients and its changes of state, by position."""
        template = self._program.template
        summed: Results = defaultdict(dict)
        for number, bundle in enumerate(self._program.bundles):
            for member, total in self._reduce(bundle, number):
                with tf.device(member.device):
                    summed[member].update(_unpack(bundle, total))
        results = {}
        for member, positions in self._state.positions().items():
            with tf.device(member.device):
                gradients = {p: self._gradient(p, member, summed) for p in positions if p in template.gradients}
            results[member] = (
                gradients,
                {p: summed[member][template.changes[p].name] for p in positions if p in template.changes},
            )
        return results

    def _gradient(self, position: int, member: Member, summed: Results) -> Any:
        gradient = self._program.template.gradients[position]
        if isinstance(gradient, tf.IndexedSlices):
            # A dense sum would cost the whole table, and would change what Adam does.
            values, indices = (tf.concat(self._each(t.name), 0) for t in (gradient.values, gradient.indices))
            return tf.IndexedSlices(
                values, indices, tf.constant(self._program.template.weights[position].shape.as_list())
            )
        if position not in self._program.cut.factored:
            return summed[member][gradient.name]
        # The workers wait for the server's other work, but nothing waits for this product.
        with tf.control_dependencies(list(self._latest[member].values())), _named_as(gradient.op):
            left, right = (tf.concat(self._each(factor.name), 0) for factor in self._program.cut.factored[position])
            return tf.matmul(left, right, transpose_a=True)

    def _reduce(self, bundle: Bundle, number: int) -> Iterator[tuple[Member, tf.Tensor]]:
        partial, members = self._partial_sums(bundle.name, bundle.source), self._layout.members(bundle.destination)
        if len(members) <= 2 or len(partial) == 1:
            # Two workers that swap gradients send no more than a reduce-scatter would, in half as many rounds.
            yield from ((member, _add(partial, member.device)) for member in members)
            return
        size = sum(shape.num_elements() for shape in bundle.shapes)
        sizes = [len(part) for part in divide(size, [1] * max(1, min(len(members), size // _LEAST_SLICE)))]
        slices = []
        for member, tensor in zip(members, partial, strict=True):
            with tf.device(member.device):
                slices.append(tf.split(tf.reshape(tensor, [-1]), sizes))
        columns = enumerate(zip(*slices, strict=True), start=number)
        sums = [_add(column, members[turn % len(members)].device) for turn, column in columns]
        for member in members:
            with tf.device(member.device):
                whole = tf.reshape(tf.concat(sums, 0), bundle.shapes[0] if len(bundle.parts) == 1 else [-1])
            yield member, whole


def _add(tensors: Sequence[tf.Tensor], device: str) -> tf.Tensor:
    with tf.device(device):
        return tf.add_n(list(tensors))


def _unpack(bundle: Bundle, total: tf.Tensor) -> dict[str, tf.Tensor]:
    if len(bundle.parts) == 1:
        return {bundle.name: total}
    flat = tf.split(total, [shape.num_elements() for shape in bundle.shapes])
    return {part.name: tf.reshape(*pair) for part, *pair in zip(bundle.parts, flat, bundle.shapes, strict=True)}


def _named_as(operation: tf.Operation) -> Any:
    """Credit the operations made inside to the layer and phase of one of the template's."""
    mark = read_mark(operation.name)
    return scope(*mark) if mark else tf.name_scope("joint")
