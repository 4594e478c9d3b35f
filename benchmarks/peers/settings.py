"""What every contender is told."""

import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

CLASSES = 1000
WORKS = ("alexnet", "vgg16", "resnet50", "mobilenetv2", "transformer", "recommender")
LEARNING_RATE = 1e-4
RESULT_TAG = "examples/s "


class Trial(NamedTuple):
    work: str
    batch_size: int
    workers: int
    seconds: float
    """How long to measure for, after the warm-up."""

    @property
    def momentum(self) -> float:
        """Momentum would touch every row of the recommender's table in every step, and so hide the network."""
        return 0.0 if self.work == "recommender" else 0.9

    @classmethod
    def from_arguments(cls) -> "Trial":
        return cls(*json.loads(sys.argv[1]))


def measure(
    trial: Trial, run_steps: Callable[[int], object], agree: Callable[[int], int] = lambda count: count
) -> None:
    """Two warm-up steps, as Layerwise has, then at least two timed ones. `agree` gives all workers the same count."""
    run_steps(1)
    started = time.perf_counter()
    run_steps(1)
    steps = agree(max(2, round(trial.seconds / (time.perf_counter() - started))))
    started = time.perf_counter()
    run_steps(steps)
    print(f"{RESULT_TAG}{steps * trial.batch_size / (time.perf_counter() - started)}", flush=True)
