"""The loss, and the averaging of ten crops, as graph operations."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask
from keras.src.losses.loss import squeeze_or_expand_to_same_rank

from layerwise_trainer.data.preprocessing import OutputPlan
from layerwise_trainer.recipe.heads import Head
from layerwise_trainer.workload import LossTerm


def by_head(heads: Sequence[Head], labels: Any, outputs: Any, weights: Any) -> list[tuple[Head, Any, Any, Any]]:
    """Each head with its labels, output and weights."""
    flat = keras.tree.flatten(outputs)
    all_weights = [None] * len(heads) if weights is None else keras.tree.flatten(weights)
    parts = zip(heads, keras.tree.flatten(labels), all_weights, strict=True)
    return [(head, label, flat[head.index], weight) for head, label, weight in parts]


def loss_terms(heads: Sequence[Head], labels: Any, outputs: Any, weights: Any) -> list[LossTerm]:
    return [_term(*part) for part in by_head(heads, labels, outputs, weights)]


def counted(head: Head, label: tf.Tensor, output: tf.Tensor) -> tf.Tensor | None:
    """One where a label counts and zero where it is masked or ignored, or None if all count."""
    masks = [get_keras_mask(output), None if head.target.ignored is None else label != head.target.ignored]
    present = [tf.cast(mask, tf.float32) for mask in masks if mask is not None]
    return present[0] * present[-1] if present else None


def probabilities(plan: OutputPlan, output: tf.Tensor) -> tf.Tensor:
    output = tf.cast(output, tf.float32)
    if not plan.logits:
        return output
    return tf.sigmoid(output) if plan.kind == "binary" else tf.nn.softmax(output)


def average_views(plans: Sequence[OutputPlan], views: int, outputs: Any) -> Any:
    """Averages probabilities, as AlexNet's authors did, and gives logits back to a model that ends in them."""

    def average(plan: OutputPlan, output: tf.Tensor) -> tf.Tensor:
        mean = tf.reduce_mean(tf.reshape(probabilities(plan, output), (-1, views, *output.shape[1:])), axis=1)
        if not plan.logits:
            return mean
        mean = tf.clip_by_value(mean, 1e-30, 1 - 1e-7)
        return tf.math.log(mean / (1 - mean) if plan.kind == "binary" else mean)

    flat = [average(plan, output) for plan, output in zip(plans, keras.tree.flatten(outputs), strict=True)]
    return keras.tree.pack_sequence_as(outputs, flat)


def _term(head: Head, label: tf.Tensor, output: tf.Tensor, weight: tf.Tensor | None) -> LossTerm:
    if output.shape.rank == 1:
        # Keras would take the whole batch for one example's units.
        output = output[:, None]
    if weight is not None:
        steps = len(head.target.shape) - (head.target.form != "index")
        weight = tf.reshape(weight, (-1, *weight.shape[1:], *[1] * (steps + 1 - weight.shape.rank)))
    value = tf.cast(head.loss(label, output, weight), tf.float32)
    value = value if head.weight == 1 else value * head.weight
    if head.loss.reduction == "sum":
        return LossTerm(value, summed=True)
    count = counted(head, label, output)
    if head.loss.reduction == "mean_with_sample_weight" and weight is not None:
        count = weight if count is None else tf.multiply(*squeeze_or_expand_to_same_rank(count, weight))
    return LossTerm(value, None if count is None else tf.reduce_sum(count))
