"""Bytes that each of four parameter servers moves in a step, under round-robin placement and under balance_variables.

    unshare -rn python benchmarks/program_balance.py

The tasks are real processes, and the bytes are the kernel's own TCP counters, read with `ss`.
"""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_NUM_INTEROP_THREADS="2")

import keras
import tensorflow as tf

from layerwise_trainer.program import balance_variables

CLUSTER = {"worker": ["127.0.0.1:2222"], "ps": [f"127.0.0.1:{2223 + index}" for index in range(4)]}
STEPS = 10
MODELS = {
    "tapering, 1024-2048-1024-1024-1024-512-256-10": (1024, 2048, 1024, 1024, 1024, 512, 256, 10),
    "AlexNet's dense layers at a quarter of the width": (2304, 1024, 1024, 250),
    "autoencoder, 2048-1024-256-64-256-1024-2048": (2048, 1024, 256, 64, 256, 1024, 2048),
}


def moved_bytes(processes):
    """Sent and received so far, over all connections of each process."""
    sockets = subprocess.run(["ss", "-tinpHO"], capture_output=True, text=True, check=True).stdout.splitlines()
    own = [" ".join(line for line in sockets if f"pid={process.pid}," in line) for process in processes]
    return [sum(map(int, re.findall(r"bytes_(?:acked|received):(\d+)", text))) for text in own]


def megabytes_per_step(widths, balanced, servers):
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(CLUSTER), rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    if balanced:
        balance_variables(strategy)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        model = keras.Sequential([keras.Input(widths[:1]), *(keras.layers.Dense(n, "relu") for n in widths[1:])])
        optimizer = keras.optimizers.SGD()
        optimizer.build(model.trainable_variables)

    def replica_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(tf.random.normal((8, widths[0]))))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    step = tf.function(lambda: strategy.run(replica_step))

    def counters_after(steps):
        for _ in range(steps):
            coordinator.schedule(step)
        coordinator.join()
        return moved_bytes(servers)

    before, after = counters_after(1), counters_after(STEPS)
    return [(end - start) / STEPS / 1e6 for start, end in zip(before, after, strict=True)]


def serve(stack, role, index):
    code = f"import tensorflow as tf; tf.distribute.Server({json.dumps(CLUSTER)}, {role!r}, {index}).join()"
    process = stack.enter_context(subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    return process


def main():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("TensorFlow's servers listen on every interface, so run this under `unshare -rn`")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with ExitStack() as stack:
        serve(stack, "worker", 0)
        servers = [serve(stack, "ps", index) for index in range(4)]
        for name, widths in MODELS.items():
            print(name)
            for label, balanced in (("round-robin", False), ("balanced", True)):
                figures = megabytes_per_step(widths, balanced, servers)
                each = " ".join(f"{figure:5.1f}" for figure in figures)
                print(f"  {label:12} MB per step: {each}   busiest {max(figures):.1f}")


if __name__ == "__main__":
    main()
