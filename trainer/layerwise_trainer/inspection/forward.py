"""One forward pass as a graph, with placeholders for the weights. No weight is allocated."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator

from layerwise.api.errors import InputError
from layerwise_trainer.inspection.units import Unit, marking, read_mark


@dataclass
class Forward:
    weights: list[tf.Tensor]
    """Placeholders, in the order of `model.weights`."""
    outputs: Any
    losses: list[tf.Tensor]
    """From `add_loss` and activity regularisers."""
    assigned: dict[int, tf.Tensor]
    """New values of weights, such as moving statistics, by position."""
    calls: list[tuple[int, Any]]
    """Each unit's number and outputs, in the order of the calls."""


def new_graph() -> tf.Graph:
    return tf.__internal__.FuncGraph("template")


def placeholder(spec: Any) -> tf.Tensor:
    return tf.compat.v1.placeholder(spec.dtype, spec.shape, name="lw-input")


def trace_forward(model: keras.Model, units: Sequence[Unit], inputs: Any, salt: tf.Tensor, training: bool) -> Forward:
    """Add the pass to the current graph. Random layers draw from their own seed and `salt` alone."""
    weights = [placeholder(weight) for weight in model.weights]
    mapping = list(zip(model.weights, weights, strict=True))
    known = {id(weight) for weight in model.weights}
    with tf.init_scope(), keras.StatelessScope(initialize_variables=False):
        states = [v for v in model.variables if id(v) not in known and v.name == "seed_generator_state"]
        states.append(global_seed_generator().state)
        seeds = [int(state.value[0]) for state in states[:-1]] + [0]
    for state, seed in zip(states, seeds, strict=True):
        mapping.append((state, tf.stack([tf.constant(seed, state.dtype), tf.cast(salt, state.dtype)])))
    mapping += [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in model.metrics_variables]

    calls: list[tuple[int, Any]] = []
    options = {"training": training} if model._call_has_training_arg else {}
    with (
        marking(units, lambda number, outputs: calls.append((number, outputs))),
        keras.StatelessScope(mapping, collect_losses=True, initialize_variables=False) as scope,
    ):
        try:
            outputs = model(inputs, **options)
        except Exception as error:
            raise InputError(f"spec.model: the model cannot be traced as a graph: {_summary(error)}") from error
    values = [scope.get_current_value(weight) for weight in model.weights]
    assigned = {position: value for position, value in enumerate(values) if value is not weights[position]}
    _refuse_what_cannot_be_placed(model, units, assigned)
    return Forward(weights, outputs, scope.losses, assigned, calls)


def inner_graphs(operation: tf.Operation) -> Iterator[tf.Graph]:
    """The bodies of a loop, a conditional or a function call."""
    for attribute in operation.op_def.attr:
        if attribute.type in ("func", "list(func)"):
            value = operation.get_attr(attribute.name)
            for function in value if isinstance(value, list) else [value]:
                yield operation.graph._get_function(function.name).graph


def upstream(operations: Iterable[tf.Operation], within: set[str] | None = None) -> dict[str, tf.Operation]:
    """These operations and all that they need, by name, going only through the names in `within` if it is given."""
    found: dict[str, tf.Operation] = {}
    pending = list(operations)
    while pending:
        operation = pending.pop()
        if operation.name not in found:
            found[operation.name] = operation
            pending += [tensor.op for tensor in operation.inputs if within is None or tensor.op.name in within]
    return found


def _with_inner(operations: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    for operation in operations:
        yield operation
        for graph in inner_graphs(operation):
            yield from _with_inner(graph.get_operations())


def _refuse_what_cannot_be_placed(model: keras.Model, units: Sequence[Unit], assigned: dict[int, tf.Tensor]) -> None:
    for position in assigned:
        if (weight := model.weights[position]).trainable:
            raise InputError(f"spec.model: the forward pass assigns to {weight.path}, which is also trained")
    for operation in tf.compat.v1.get_default_graph().get_operations():
        if any("Variable" in inner.type or inner.type == "ResourceGather" for inner in _with_inner([operation])):
            mark = read_mark(operation.name)
            raise InputError(
                f"spec.model: {f'layer {units[mark[0]].name}' if mark else 'the model'} uses a variable that is not"
                " among the model's weights, and so would never be trained; create it with add_weight"
            )


def _summary(error: Exception) -> str:
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").partition("Arguments received by")[0]
    return f"{type(error).__name__}: {' '.join(text.split())[:500]}"
