"""What `model.compile` was given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras

from layerwise.api.errors import InputError


@dataclass(frozen=True)
class Compiled:
    optimizer: Any = None
    loss: Any = None
    loss_weights: Any = None
    metrics: Any = None
    weighted_metrics: Any = None


def take_compiled(model: keras.Model) -> Compiled:
    """Leaves the model uncompiled, so that loading the saved one needs none of its losses and metrics."""
    if not model.compiled:
        return Compiled()
    given = model._compile_config.config
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if isinstance(rate := getattr(optimizer, "_learning_rate", None), keras.Variable):
        # A rate that was assigned after compiling would be forgotten with the scope that the model is built in.
        rate._initializer = keras.initializers.Constant(float(rate.value))
    compiled = Compiled(
        model.optimizer, *(given[key] for key in ("loss", "loss_weights", "metrics", "weighted_metrics"))
    )
    for metric in filter(None, (model._loss_tracker, model._compile_metrics)):
        model._tracker.untrack(metric)
    model.compiled = False
    model.optimizer = model.loss = model._compile_loss = model._compile_metrics = model._loss_tracker = None
    return compiled


def per_output(value: Any, names: Sequence[str], what: str) -> list[Any]:
    """An argument of `compile` for each output: by name, by position, or one for all."""
    if isinstance(value, dict):
        if unknown := [key for key in value if key not in names]:
            raise InputError(f"spec.model: its {what} names {unknown[0]!r}, but its outputs are {', '.join(names)}")
        return [value.get(name) for name in names]
    if not isinstance(value, list | tuple):
        return [value] * len(names)
    if len(value) != len(names):
        raise InputError(f"spec.model: its {what} has {len(value)} entries for the outputs {', '.join(names)}")
    return list(value)
