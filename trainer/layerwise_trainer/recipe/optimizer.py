"""The optimizer and its learning rate. The engine applies clipping, decay and loss scaling itself."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from layerwise.api.errors import InputError
from layerwise.api.training import OptimizerSpec, ScheduleSpec, TrainingSpec
from layerwise_trainer.recipe.names import find_named
from layerwise_trainer.user_code import blamed_on

_FIELD = "spec.training.optimizer"
_CLIPS = ("clipvalue", "clipnorm", "global_clipnorm")
_UNSUPPORTED = {
    "use_ema": "Layerwise keeps no moving average of the weights",
    "gradient_accumulation_steps": "raise spec.training.batchSize instead; the plan cuts it into micro-batches",
}
_Schedule = keras.optimizers.schedules.LearningRateSchedule


@dataclass(frozen=True)
class Optimization:
    make: Callable[[], keras.optimizers.Optimizer]
    learning_rate: Callable[[tf.Tensor, int], tf.Tensor]
    gradient_decay: float
    clip_value: float | None
    clip_norm: float | None
    global_clip_norm: float | None
    loss_scaling: bool


def plan_optimization(training: TrainingSpec, compiled: Any, folder: Path) -> Optimization:
    """`compiled` is the compiled model's optimizer, if it has one."""
    spec = training.optimizer or OptimizerSpec()
    loss_scaling = isinstance(compiled, keras.optimizers.LossScaleOptimizer)
    inherited = None if spec.name else compiled.inner_optimizer if loss_scaling else compiled
    if inherited is None:
        kind = find_named(spec.name or "adam", keras.optimizers, keras.Optimizer, folder, f"{_FIELD}.name")
        config = {}
    else:
        kind, config, rate = type(inherited), inherited.get_config(), inherited._learning_rate
        if callable(rate) and not isinstance(rate, _Schedule):
            raise InputError("spec.model: its learning rate is a Python function. Use a Keras schedule")
        if getattr(inherited, "_exclude_from_weight_decay", None):
            raise InputError("spec.model: exclude_from_weight_decay was given variables. Give it var_names instead")
        config["learning_rate"] = rate if isinstance(rate, _Schedule) else config["learning_rate"]
    config |= _overrides(spec, kind)
    clips = [config.pop(name, None) for name in _CLIPS]
    for name, reason in _UNSUPPORTED.items():
        if config.get(name):
            raise InputError(f"{_FIELD if name in spec.args else 'spec.model'}: {name} is not supported: {reason}")
    loss_scaling |= bool(config.pop("loss_scale_factor", None))
    own_schedule = config["learning_rate"] if isinstance(config.get("learning_rate"), _Schedule) else None
    if own_schedule:
        config["learning_rate"] = float(getattr(own_schedule, "initial_learning_rate", None) or own_schedule(0))

    def make() -> keras.optimizers.Optimizer:
        optimizer = kind(**config)
        if pattern := getattr(inherited, "_exclude_from_weight_decay_pattern", None):
            optimizer.exclude_from_weight_decay(var_names=[pattern.pattern])
        return optimizer

    with blamed_on(_FIELD):
        base = float(make().get_config()["learning_rate"])
    rate_at = _learning_rate(config.get("learning_rate", base), own_schedule, training, folder)
    decay = (spec.weight_decay or 0.0) if kind is keras.optimizers.SGD else 0.0
    return Optimization(make, rate_at, decay, clips[0], clips[1], clips[2], loss_scaling)


def _overrides(spec: OptimizerSpec, kind: Any) -> dict[str, Any]:
    overrides = dict(spec.args)
    if spec.learning_rate is not None:
        overrides["learning_rate"] = spec.learning_rate
    if spec.momentum is not None:
        if "momentum" not in inspect.signature(kind).parameters:
            raise InputError(f"{_FIELD}.momentum: {kind.__name__} has no momentum. Name another optimizer, such as sgd")
        overrides["momentum"] = spec.momentum
    if spec.weight_decay is not None:
        overrides["weight_decay"] = None if kind is keras.optimizers.SGD else spec.weight_decay
    if any(clips := (spec.clip_value, spec.clip_norm, spec.global_clip_norm)):
        overrides.update(zip(_CLIPS, clips, strict=True))
    return overrides


def _learning_rate(
    base: float, inherited: Any, training: TrainingSpec, folder: Path
) -> Callable[[tf.Tensor, int], tf.Tensor]:
    spec = training.schedule or ScheduleSpec()
    schedule = inherited if spec.name == "constant" else None
    if spec.name not in ("constant", "cosine", "linear", "step", "exponential"):
        kind = find_named(spec.name, keras.optimizers.schedules, _Schedule, folder, "spec.training.schedule.name")
        starts = (
            {"initial_learning_rate": base} if "initial_learning_rate" in inspect.signature(kind).parameters else {}
        )
        with blamed_on("spec.training.schedule.args"):
            schedule = kind(**{**starts, **spec.args})

    def rate_at(step: tf.Tensor, steps_per_epoch: int) -> tf.Tensor:
        done = tf.cast(step, tf.float32)
        total = training.total_steps(steps_per_epoch)
        progress = tf.clip_by_value((done - spec.warmup_steps) / max(1, total - spec.warmup_steps), 0, 1)
        match spec.name:
            case _ if schedule is not None:
                rate = tf.cast(schedule(step), tf.float32)
            case "cosine":
                rate = base * (1 + tf.cos(math.pi * progress)) / 2
            case "linear":
                rate = base * (1 - progress)
            case "step":
                falls = step >= tf.constant([epoch * steps_per_epoch for epoch in spec.epochs], tf.int64)
                rate = base * spec.factor ** tf.reduce_sum(tf.cast(falls, tf.float32))
            case "exponential":
                rate = base * spec.factor ** (done / steps_per_epoch)
            case _:
                rate = tf.constant(base, tf.float32)
        return rate * tf.minimum((done + 1) / spec.warmup_steps, 1) if spec.warmup_steps else rate

    if schedule is not None:
        with blamed_on("the learning-rate schedule cannot run in a graph"):
            tf.function(lambda step: rate_at(step, 1)).get_concrete_function(tf.TensorSpec((), tf.int64))
    return rate_at
