"""Weights and optimizer state, on the tasks that hold them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from layerwise.api.errors import InputError
from layerwise_trainer.engine.layout import Layout, Member
from layerwise_trainer.engine.stored import Stored, distribute
from layerwise_trainer.workload import Workload


@dataclass
class Shard:
    """What one device holds, by position in `model.weights`."""

    weights: dict[int, keras.Variable]
    optimizer: keras.optimizers.Optimizer | None
    slots: dict[int, list[keras.Variable]]
    counters: list[keras.Variable]
    """The optimizer's state that belongs to no weight. It is equal on all tasks."""


class State:
    def __init__(self, workload: Workload, layout: Layout, initial: Callable[[int], Any]) -> None:
        """`initial` gives a weight's first value. It is called once, under the CPU that should compute it."""
        self._workload = workload
        self._splits = layout.splits
        held: dict[Member, dict[int, keras.Variable]] = {}
        for position, model_weight in enumerate(workload.model.weights):
            holders, split = layout.holders(position), layout.splits.get(position)
            # No server may have room for the whole of a split weight, and the chief needs that room to save it.
            with tf.device((layout.chief if split else holders[0]).cpu):
                value = initial(position)
            for member, part in zip(holders, distribute(value, [m.cpu for m in holders], split), strict=True):
                with tf.device(member.device):
                    held.setdefault(member, {})[position] = _like(model_weight, part)
        self.shards = {member: _shard(workload, member, weights) for member, weights in held.items()}

    def variable(self, member: Member, position: int) -> tf.Variable:
        return self.shards[member].weights[position].value

    def stored(self) -> dict[str, Stored]:
        """All state, under names that do not depend on the placement."""
        found: dict[str, Stored] = {}
        for member in sorted(self.shards):
            shard = self.shards[member]
            named = [(weight_key(position), position, weight) for position, weight in shard.weights.items()]
            named += [(f"slots/{p}/{n}", p, slot) for p, slots in shard.slots.items() for n, slot in enumerate(slots)]
            named += [(f"counters/{number}", -1, counter) for number, counter in enumerate(shard.counters)]
            for key, position, variable in named:
                found.setdefault(key, Stored([], self._splits.get(position))).variables.append(variable.value)
        return found

    def lend_to_model(self) -> None:
        """Back the model's variables by the trained ones, so that saving it fetches one weight at a time."""
        stored = self.stored()
        for position, weight in enumerate(self._workload.model.weights):
            own = stored[weight_key(position)]
            fits_a_message = math.prod(own.shape) * own.dtype.size < 2**31 - 2**20
            weight._value = own.variables[0] if fits_a_message and not own.split else own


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
