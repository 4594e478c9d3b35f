"""Weights and optimizer state, on the tasks that hold them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layerwise.api.errors import InputError
from layerwise_trainer.engine.layout import Layout, Member
from layerwise_trainer.workload import Workload

Array = np.ndarray[Any, Any]

# A gRPC message stops at 2 GiB, and the chief should need little memory.
_CHUNK_BYTES = 64 << 20


@dataclass
class Shard:
    """What one task holds, by position in `model.weights`."""

    weights: dict[int, keras.Variable]
    optimizer: keras.optimizers.Optimizer | None
    slots: dict[int, list[keras.Variable]]
    counters: list[keras.Variable]
    """The optimizer's state that belongs to no weight. It is equal on all tasks."""


class State:
    def __init__(self, workload: Workload, layout: Layout, initial: Callable[[int], Any]) -> None:
        """`initial` gives a weight's first value. It is called once, under the CPU of a task that holds the weight."""
        self._workload = workload
        held: dict[Member, dict[int, keras.Variable]] = {}
        for position, model_weight in enumerate(workload.model.weights):
            holders = layout.members(layout.weight_sites[position])
            with tf.device(holders[0].cpu):
                value = upload(initial(position))
            for member in holders:
                with tf.device(member.device):
                    held.setdefault(member, {})[position] = _like(model_weight, value)
        self.shards = {member: _shard(workload, member, weights) for member, weights in held.items()}

    def variable(self, member: Member, position: int) -> tf.Variable:
        return self.shards[member].weights[position].value

    def positions(self) -> dict[Member, list[int]]:
        return {member: list(shard.weights) for member, shard in self.shards.items()}

    def copies(self) -> dict[str, list[tf.Variable]]:
        """All state under names that do not depend on the placement, each with every copy of it."""
        found: dict[str, list[tf.Variable]] = {}
        for shard in self.shards.values():
            named = {weight_key(position): weight for position, weight in shard.weights.items()}
            named |= {f"slots/{p}/{n}": slot for p, slots in shard.slots.items() for n, slot in enumerate(slots)}
            named |= {f"counters/{number}": counter for number, counter in enumerate(shard.counters)}
            for key, variable in named.items():
                found.setdefault(key, []).append(variable.value)
        return found

    def lend_to_model(self) -> None:
        """Back the model's variables by the trained ones, so that saving it fetches one weight at a time."""
        copies = self.copies()
        for position, weight in enumerate(self._workload.model.weights):
            variable = copies[weight_key(position)][0]
            fits_a_message = variable.shape.num_elements() * variable.dtype.size < 2**31 - 2**20
            weight._value = variable if fits_a_message else tf.Variable(download(variable))


def weight_key(position: int) -> str:
    return f"weights/{position}"


def _like(model_weight: keras.Variable, value: tf.Tensor) -> keras.Variable:
    # Optimizers choose rules by a variable's name or path.
    with keras.name_scope(model_weight.path.rpartition("/")[0].replace("/", "_") or "model"):
        variable = keras.Variable(
            value, dtype=model_weight.dtype, trainable=model_weight.trainable, name=model_weight.name
        )
    variable.regularizer, variable.constraint = model_weight.regularizer, model_weight.constraint
    return variable


def _shard(workload: Workload, member: Member, weights: dict[int, keras.Variable]) -> Shard:
    trained = {position: weight for position, weight in weights.items() if weight.trainable}
    if not trained:
        return Shard(weights, None, {}, [])
    with tf.device(member.device):
        optimizer = workload.recipe.optimizer()
        optimizer.build(list(trained.values()))
    # A Keras optimizer keeps each kind of slot in a list that runs parallel to its variables.
    owners = {
        id(slot): position
        for name, kind in vars(optimizer).items()
        if name != "_variables" and isinstance(kind, list) and len(kind) == len(trained)
        for position, slot in zip(trained, kind, strict=True)
    }
    shard = Shard(weights, optimizer, {position: [] for position in trained}, [])
    for variable in optimizer.variables:
        if id(variable) in owners:
            shard.slots[owners[id(variable)]].append(variable)
        elif variable.ndim == 0:
            shard.counters.append(variable)
        else:
            raise InputError(
                f"spec.training.optimizer: {type(optimizer).__name__} cannot be divided among tasks, because"
                f" {variable.name} belongs to no one weight; keep slots in lists, as add_optimizer_variables makes them"
            )
    return shard


def _chunks(shape: Sequence[int], item_bytes: int) -> list[slice]:
    rows = max(1, _CHUNK_BYTES // max(1, math.prod(shape[1:]) * item_bytes))
    return [slice(start, start + rows) for start in range(0, shape[0], rows)] if shape else []


def upload(value: Any) -> tf.Tensor:
    """A tensor on the current device."""
    if not isinstance(value, np.ndarray) or len(chunks := _chunks(value.shape, value.itemsize)) < 2:
        return tf.identity(value)
    return tf.concat([tf.identity(value[chunk]) for chunk in chunks], 0)


def stream(variable: tf.Variable) -> Iterator[Array]:
    """A variable's value on the chief, in blocks of rows."""
    chunks = _chunks(variable.shape.as_list(), variable.dtype.size)
    with tf.device(variable.device):
        value = variable.read_value()
    for chunk in chunks if len(chunks) > 1 else [None]:
        with tf.device(variable.device):
            block = value if chunk is None else value[chunk]
        yield np.asarray(block)


def download(variable: tf.Variable) -> Array:
    blocks = list(stream(variable))
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
