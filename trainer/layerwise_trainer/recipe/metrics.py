"""The metrics of validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.compile_utils import get_metric

from layerwise.api.errors import InputError
from layerwise.api.training import TrainingSpec
from layerwise_trainer.recipe.compiled import Compiled, per_output
from layerwise_trainer.recipe.heads import Head
from layerwise_trainer.recipe.losses import by_head, counted, probabilities
from layerwise_trainer.recipe.names import find_named
from layerwise_trainer.user_code import blamed_on

_TOP5 = "top5_accuracy"


@dataclass(frozen=True)
class Measure:
    name: str
    head: int
    make: Callable[[], keras.Metric]
    compiled: bool = False
    """It sees the outputs as they are, as under `fit`. The others see probabilities."""
    weighted: bool = False


def plan_metrics(
    heads: Sequence[Head], outputs: Sequence[str], training: TrainingSpec, compiled: Compiled, folder: Path
) -> list[Measure]:
    measures: dict[str, Measure] = {}
    for place, head in enumerate(heads):
        own = [Measure(name, place, _named(name, head, folder)) for name in training.metrics]
        if not own:
            with blamed_on("spec.model: its metrics"):
                own = _compiled(compiled, outputs, head, place)
        if head.output.kind != "values":
            wide = head.output.kind == "classes" and (head.target.classes or 0) > 5 and not own
            usual = [name for name in ("accuracy", _TOP5)[: 1 + wide] if name not in [m.name for m in own]]
            own = [*own, *(Measure(name, place, _named(name, head, folder)) for name in usual)]
        for measure in own:
            name = measure.name.rpartition(":")[2]
            name = f"{head.output.name}_{name}" if len(outputs) > 1 else name
            name = f"weighted_{name}" if name in measures and measure.weighted else name
            name = f"{name}_{len(measures)}" if name in measures else name
            measures[name] = replace(measure, name=name)
    # Scripts read `accuracy`, whatever the outputs are called.
    if first := next((m for m in measures.values() if m.name == f"{heads[m.head].output.name}_accuracy"), None):
        measures.setdefault("accuracy", replace(first, name="accuracy"))
    return list(measures.values())


class MetricSet:
    def __init__(self, measures: Sequence[Measure], heads: Sequence[Head], shapes: Sequence[Any]) -> None:
        """`shapes` are those of the flattened outputs, without the batch axis."""
        self._heads = heads
        self._metrics = [(measure, measure.make()) for measure in measures]
        for measure, metric in self._metrics:
            if not metric.variables or getattr(metric, "_built", True) is False:
                # Some metrics make their variables when they first see the outputs' shape.
                head = heads[measure.head]
                output = keras.KerasTensor((None, *shapes[head.index]))
                label = keras.KerasTensor(head.target.spec.shape, head.target.spec.dtype.name)
                keras.src.backend.compute_output_spec(partial(_update, measure, metric, head), label, output, None)

    @property
    def variables(self) -> Sequence[keras.Variable]:
        return [variable for _, metric in self._metrics for variable in metric.variables]

    def update_state(self, labels: Any, outputs: Any, weights: Any, /) -> None:
        parts = by_head(self._heads, labels, outputs, weights)
        for measure, metric in self._metrics:
            _update(measure, metric, *parts[measure.head])

    def result(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for measure, metric in self._metrics:
            value = metric.result()
            results.update(value if isinstance(value, dict) else {measure.name: value})
        return results

    def goals(self) -> dict[str, str | None]:
        """Whether each metric should rise or fall, where Keras knows."""
        known = {"up": "max", "down": "min"}
        return {measure.name: known.get(getattr(metric, "_direction", "")) for measure, metric in self._metrics}


def _update(measure: Measure, metric: keras.Metric, head: Head, label: Any, output: Any, weight: Any) -> None:
    if measure.compiled:
        metric.update_state(label, output, sample_weight=weight if measure.weighted else None)
        return
    mask, output = counted(head, label, output), probabilities(head.output, output)
    if output.shape.rank == 1:
        output = output[:, None]
    if head.target.form == "index" and isinstance(metric, _WANT_ONE_HOT):
        label = tf.one_hot(label, head.target.classes)
    if head.target.form == "index" and mask is not None:
        label = tf.maximum(label, 0)
    metric.update_state(label, tf.identity(output), sample_weight=mask)


_WANT_ONE_HOT = (
    keras.metrics.AUC,
    keras.metrics.CategoricalAccuracy,
    keras.metrics.CategoricalCrossentropy,
    keras.metrics.FBetaScore,
    keras.metrics.Precision,
    keras.metrics.Recall,
    keras.metrics.TopKCategoricalAccuracy,
)


def _named(name: str, head: Head, folder: Path) -> Callable[[], keras.Metric]:
    metrics, sparse = keras.metrics, head.target.form == "index" or head.target.form == "value"
    if name.lower() in ("accuracy", "acc", _TOP5):
        if head.output.kind == "values" or (name == _TOP5 and head.output.kind == "binary"):
            raise InputError(f"spec.training.metrics: {name} does not suit the loss {head.loss.name}")
        if name == _TOP5:
            return partial(metrics.SparseTopKCategoricalAccuracy if sparse else metrics.TopKCategoricalAccuracy, k=5)
        if head.output.kind == "binary":
            return partial(metrics.BinaryAccuracy)
        return partial(metrics.SparseCategoricalAccuracy if sparse else metrics.CategoricalAccuracy)
    found = find_named(name, metrics, keras.Metric, folder, "spec.training.metrics")
    if found is metrics.F1Score:
        return partial(found, average="macro", threshold=0.5 if head.output.kind == "binary" else None)
    if isinstance(found, keras.Metric):
        return partial(_copy, found)
    return partial(found) if isinstance(found, type) else partial(metrics.MeanMetricWrapper, found, name="own")


def _compiled(compiled: Compiled, outputs: Sequence[str], head: Head, place: int) -> list[Measure]:
    measures = []
    label = keras.KerasTensor(head.target.spec.shape)
    output = keras.KerasTensor((*label.shape, head.target.classes) if head.target.form == "index" else label.shape)
    for weighted, given in enumerate((compiled.metrics, compiled.weighted_metrics)):
        own = per_output(given, outputs, "metrics")[head.index] if len(outputs) > 1 else given
        for identifier in filter(None, keras.tree.flatten(own)):
            if identifier in ("accuracy", "acc") and head.output.kind != "values" and not weighted:
                # Keras's choice would cut logits at 0.5.
                measures.append(Measure(identifier, place, _named(identifier, head, Path())))
            else:
                metric = get_metric(identifier, label, output)
                measures.append(Measure(metric.name, place, partial(_copy, metric), True, bool(weighted)))
    return measures


def _copy(metric: keras.Metric) -> keras.Metric:
    if type(metric) is keras.metrics.MeanMetricWrapper:
        return keras.metrics.MeanMetricWrapper(metric._fn, name=metric.name.strip("<>"), **metric._fn_kwargs)
    copy = type(metric).from_config(metric.get_config())
    # Users' metrics often leave their settings out of `get_config`.
    vars(copy).update(
        {k: v for k, v in vars(metric).items() if not k.startswith("_") and isinstance(v, int | float | str)}
    )
    return copy
