"""A small model, and data factories that slow its job down, each in one way."""

import json
import os
import subprocess
import sys
import time

import keras
import numpy as np
import tensorflow as tf

EXAMPLES = 64

# Lets its parent run for a fifth of the time, as a CPU limit would. The turns are much longer than the scheduler's, so
# that on a busy machine it still gets a fifth of what the other worker gets.
_THROTTLE = """
import os, signal, time
parent = os.getppid()
while os.getppid() == parent:
    os.kill(parent, signal.SIGSTOP)
    time.sleep(0.16)
    os.kill(parent, signal.SIGCONT)
    time.sleep(0.04)
"""


def model(filters):
    convolutions = [keras.layers.Conv2D(filters, 3, activation="relu") for _ in range(2)]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10, name="fc1")]
    return keras.Sequential([keras.Input((48, 48, 3)), *convolutions, *head])


def _images():
    random = np.random.default_rng(0)
    return random.normal(size=(EXAMPLES, 48, 48, 3)).astype("float32"), random.integers(10, size=EXAMPLES)


def slow_input():
    images, labels = _images()

    def examples():
        for example in zip(images, labels, strict=True):
            time.sleep(0.04)
            yield example

    signature = tf.TensorSpec((48, 48, 3)), tf.TensorSpec((), tf.int64)
    return tf.data.Dataset.from_generator(examples, output_signature=signature), tf.data.Dataset.from_tensor_slices(
        (images, labels)
    )


def slow_worker():
    if json.loads(os.environ.get("TF_CONFIG", "{}")).get("task") == {"type": "worker", "index": 1}:
        subprocess.Popen([sys.executable, "-c", _THROTTLE])
    return _images()
