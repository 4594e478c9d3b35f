import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from layerwise.api.report import REPORT_TAG, Report
from layerwise_trainer.program import ReportCallback, Reporter

X = np.random.default_rng(0).normal(size=(256, 16)).astype("float32")
Y = np.arange(256) % 4


@pytest.fixture(autouse=True)
def _alone(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)


def reports(capsys):
    lines = capsys.readouterr().out.splitlines()
    assert not any(REPORT_TAG in line[1:] for line in lines)
    return [Report.model_validate_json(line[len(REPORT_TAG) :], strict=True) for line in lines if REPORT_TAG in line]


def lopsided():
    """Nearly all the arithmetic is in `heavy`, which TensorFlow fuses with the ReLU after it."""
    keras.utils.set_random_seed(1)
    return keras.Sequential(
        [
            keras.Input((16,)),
            keras.layers.Dense(2048, name="light"),
            keras.layers.Dense(2048, name="heavy"),
            keras.layers.ReLU(name="relu"),
            keras.layers.Dense(4, name="logits"),
        ]
    )


def train(model, optimizer, reporter=None, compile_step=tf.function):
    @compile_step
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(Y, model(X), from_logits=True))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    for _ in range(3):
        loss = step()
        if reporter:
            reporter.step(loss)
    if reporter:
        reporter.close()
    return float(loss)


def seconds(report):
    """Forward, backward and update times, by layer."""
    assert [layer.name for layer in report.layers] == ["light", "heavy", "relu", "logits"]
    return np.array([(x.forward_seconds, x.backward_seconds, x.update_seconds) for x in report.layers])


def test_the_time_goes_to_the_layer_that_does_the_work(capsys):
    model, optimizer, runs = lopsided(), keras.optimizers.SGD(), []
    for _ in range(3):  # a busy machine can stretch any one operation, but not the same one each time
        train(model, optimizer, Reporter(model, optimizer))
        runs.append(seconds(reports(capsys)[-1]))
    light, heavy, relu, logits = np.min(runs, axis=0)
    assert (heavy > np.max([light, relu, logits], axis=0)).all(), runs


def test_a_custom_loop_reports_its_progress_and_each_layers_times(capsys):
    model, optimizer = lopsided(), keras.optimizers.SGD()
    loss = train(model, optimizer, Reporter(model, optimizer, batch_size=256, first_step=7, total_steps=10))

    last = reports(capsys)[-1]
    assert (last.steps, last.total_steps, last.resumed_from_step, last.sampled_steps) == (10, 10, 7, 1)
    assert last.loss == last.history[-1].loss == loss
    assert last.examples_per_second == pytest.approx(256 / last.step_seconds)
    assert seconds(last)[[0, 1, 3]].all()
    assert loss == train(lopsided(), keras.optimizers.SGD())
    assert "call" not in vars(model.layers[0]) and "update_step" not in vars(optimizer)


def test_the_callback_reports_a_fit_that_was_traced_before(capsys, tmp_path):
    model = lopsided()
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    model.fit(X, Y, 256, verbose=0)
    callbacks = [ReportCallback(128), keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")]

    history = model.fit(X, Y, 128, epochs=3, initial_epoch=1, validation_data=(X, Y), callbacks=callbacks).history

    last = reports(capsys)[-1]
    assert (last.steps, last.total_steps, last.resumed_from_step, last.epoch) == (6, 6, 2, 3)
    assert last.validation == pytest.approx({"loss": history["val_loss"][-1], "accuracy": history["val_accuracy"][-1]})
    assert [point.step for point in last.history if point.validation_loss] == [4, 6]
    assert seconds(last)[[0, 1, 3]].all()
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(X), model(X))


def test_an_eager_loop_gets_progress_and_is_told_why_it_gets_no_layer_times(capsys):
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(4)])
    train(model, keras.optimizers.SGD(), Reporter(model), compile_step=lambda step: step)
    output = capsys.readouterr()
    assert '"steps":3' in output.out
    assert "tf.function" in output.err


def test_training_goes_on_while_the_program_uses_the_profiler_itself(capsys, tmp_path):
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(4)])
    with tf.profiler.experimental.Profile(str(tmp_path)):
        train(model, keras.optimizers.SGD(), Reporter(model))
    last = reports(capsys)[-1]
    assert (last.steps, last.layers) == (3, [])


def test_a_loss_that_is_not_finite_is_left_out(capsys):
    reporter = Reporter()
    reporter.step(1.5)
    reporter.step(float("nan"))
    reporter.end_epoch({"loss": float("inf"), "accuracy": np.float32(0.5)})
    last = reports(capsys)[-1]
    assert (last.loss, last.validation, [point.loss for point in last.history]) == (None, {"accuracy": 0.5}, [1.5])


@pytest.mark.parametrize(
    ("roles", "task", "speaks"),
    [
        (["worker"], ("worker", 0), True),
        (["worker"], ("worker", 1), False),
        (["chief", "worker"], ("worker", 0), False),
        (["master", "worker"], ("master", 0), True),
        (["worker", "evaluator"], ("evaluator", 0), False),
    ],
)
def test_only_the_task_that_the_operator_reads_prints(capsys, monkeypatch, roles, task, speaks):
    config = {"cluster": {role: ["unused:1"] for role in roles}, "task": {"type": task[0], "index": task[1]}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    reporter = Reporter()
    reporter.step(1.0)
    reporter.close()
    assert bool(reports(capsys)) == speaks
