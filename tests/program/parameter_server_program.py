"""A ParameterServerStrategy program with the added lines, and its tasks. Needs a network namespace of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

CLUSTER = {"worker": ["127.0.0.1:2222"], "ps": [f"127.0.0.1:{2223 + index}" for index in range(4)]}
WIDTHS = (512, 1024, 512, 512, 512, 256, 10)


def serve(role):
    """One process holds all the role's servers, which saves importing TensorFlow four times."""
    code = f"""
import tensorflow as tf
servers = [tf.distribute.Server({CLUSTER}, {role!r}, index) for index in range({len(CLUSTER[role])})]
servers[0].join()"""
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def train():
    import keras
    import tensorflow as tf

    from layerwise_trainer.program import Reporter, balance_variables

    def build(balanced):
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(CLUSTER), rpc_layer="grpc")
        strategy = tf.distribute.ParameterServerStrategy(resolver)
        if balanced:
            balance_variables(strategy)
        with strategy.scope():
            layers = [keras.layers.Dense(width, name=f"fc{number}") for number, width in enumerate(WIDTHS[1:], 1)]
            model = keras.Sequential([keras.Input(WIDTHS[:1]), *layers])
            optimizer = keras.optimizers.SGD(1e-4, momentum=0.9)
            optimizer.build(model.trainable_variables)
        for name, variables in (("weights", model.weights), ("slots", optimizer.momentums)):
            places = [(tf.DeviceSpec.from_string(v.value.device).task, v.shape.num_elements()) for v in variables]
            print(f"{name}-{'balanced' if balanced else 'stock'}", json.dumps(places))
        return strategy, model, optimizer

    build(balanced=False)
    strategy, model, optimizer = build(balanced=True)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    reporter = Reporter(model, optimizer, batch_size=64)

    def replica_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(tf.random.normal((64, WIDTHS[0]))) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    step = tf.function(lambda: strategy.run(replica_step))
    deadline = time.monotonic() + 120
    while not reporter._sampler.timings()[0] and time.monotonic() < deadline:
        losses = [coordinator.schedule(step) for _ in range(5)]
        coordinator.join()
        reporter.step(losses[-1], steps=5)
    reporter.close()


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["TF_NUM_INTEROP_THREADS"] = "2"
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {**CLUSTER, "chief": [""]}, "task": {"type": "chief", "index": 0}})
    with ExitStack() as stack:
        for role in CLUSTER:
            stack.callback(serve(role).kill)
        train()
