"""Whether per-layer times are true, and what taking them costs.

python -m benchmarks.layer_times accuracy    # on one thread, against each layer timed alone
python -m benchmarks.layer_times cost        # throughput with and without timing
"""

import os
import statistics
import sys
import time
from functools import partial
from typing import Any

from layerwise_trainer.runtime import load_tensorflow

if sys.argv[1:] == ["accuracy"]:
    os.environ |= {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
load_tensorflow()

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

from benchmarks.one_process import train  # noqa: E402
from layerwise_trainer.models.networks import alexnet  # noqa: E402

ROWS = 16
SGD = {"name": "sgd", "learningRate": 1e-4, "momentum": 0.9}


class Slow(keras.Layer):
    """Slow on purpose: it does many element-wise passes, which no count of products would predict."""

    def call(self, x: Any) -> Any:
        for _ in range(40):
            x = keras.ops.sin(x)
        return x


def slowed() -> keras.Model:
    first, *others = alexnet().layers
    return keras.Sequential([keras.Input((227, 227, 3)), first, Slow(name="slow"), *others])


def seconds_alone(layer: keras.Layer, is_first: bool) -> float:
    """The layer's forward and backward pass as a function of its own."""
    inputs, upstream = (tf.random.uniform((ROWS, *tensor.shape[1:])) for tensor in (layer.input, layer.output))

    @tf.function
    def both_passes(x: tf.Tensor, gradient: tf.Tensor) -> Any:
        y = layer(x, training=True)
        return y, tf.gradients(y, [weight.value for weight in layer.weights] + [x] * (not is_first), gradient)

    times = []
    for _ in range(7):
        started = time.perf_counter()
        both_passes(inputs, upstream)
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])


def accuracy() -> None:
    for build, source in [(alexnet, {"name": "alexnet"}), (slowed, {"factory": "benchmarks.layer_times:slowed"})]:
        report = train(source, {"format": "synthetic"}, batchSize=ROWS, steps=8, optimizer=SGD, kernels="Stock")
        (worker,) = report.tasks
        share = 1 - worker.unattributed_seconds / worker.busy_seconds
        print(f"{build.__name__}: layers are {share:.1%} of the busy time, which is", end=" ")
        print(f"{worker.busy_seconds / (report.step_seconds or 1):.1%} of the step")
        measured = {layer.name: layer.forward_seconds + layer.backward_seconds for layer in report.layers}
        print(f"  the slowest is {max(measured, key=lambda name: measured[name])}")
        for number, layer in enumerate(build().layers):
            if measured[layer.name] > 0.002 and (build is alexnet or layer.name == "slow"):
                alone = seconds_alone(layer, number == 0)
                ours = measured[layer.name]
                print(f"  {layer.name:8}{ours * 1e3:8.1f} ms, and{alone * 1e3:8.1f} ms alone{ours / alone - 1:+7.0%}")


def cost() -> None:
    works = {
        "softmax": (partial(train, {"name": "softmax"}, {"format": "synthetic", "examples": 10**7}, steps=10_000), 14),
        "alexnet": (
            partial(
                train,
                {"name": "alexnet"},
                {"format": "synthetic"},
                batchSize=ROWS,
                steps=22,
                optimizer=SGD,
                kernels="Stock",
            ),
            4,
        ),
    }
    for name, (run, rounds) in works.items():
        rates: dict[bool, list[float]] = {True: [], False: []}
        for number in range(rounds):
            for timed in (number % 2 == 0, number % 2 == 1):
                rates[timed].append(run(timeLayers=timed).examples_per_second or 0)
        timed_rate, plain_rate = (statistics.median(rates[timed]) for timed in (True, False))
        print(f"{name}: {timed_rate:,.1f} examples/s with timing, {plain_rate:,.1f} without", end=" ")
        print(f"({min(rates[False]):,.1f} to {max(rates[False]):,.1f}): a cost of {1 - timed_rate / plain_rate:.1%}")


if __name__ == "__main__":
    {"accuracy": accuracy, "cost": cost}.get("".join(sys.argv[1:]), lambda: sys.exit(__doc__))()
