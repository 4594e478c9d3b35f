"""TFJobs that went through `layerwise convert`."""

import re

import pytest

from tests.metrics.queries import run_queries
from tests.pods.jobs import ROOT, TRAINER_IMAGE, Job

pytestmark = pytest.mark.pods


@pytest.fixture
def convert_and_apply(new_space):
    space = new_space()
    space.add_claim(mode="ReadWriteMany")

    def start(name, epochs=None):
        manifest = space.layerwise("convert", ROOT / f"manifests/examples/tfjob-{name}.yaml")
        manifest = re.sub(r"image: \S+", f"image: {TRAINER_IMAGE}", manifest)
        manifest = re.sub(r"(- --epochs\s+- ).*", rf'\1"{epochs}"', manifest)
        space.kubectl("apply", "-f", "-", stdin=manifest)
        return Job(space, name)

    yield start
    space.kubectl("delete", "trainingjobs", "--all")


def test_a_multi_worker_program_succeeds_without_a_chief(convert_and_apply):
    job = convert_and_apply("multi-worker")
    job.reaches("Succeeded")
    assert float(re.search(r"step 200: loss (\S+)", job.log("worker"))[1]) < 0.2


def test_a_parameter_server_program_survives_the_loss_of_a_worker(convert_and_apply):
    job = convert_and_apply("parameter-server", epochs=20)
    job.until(lambda _: "epoch 1:" in job.log(), "the first epoch")
    before = job.pod_uids()
    assert before.keys() == {"chief-0", "worker-0", "worker-1", "ps-0", "evaluator-0"}
    job.space.kubectl("delete", "pod/parameter-server-worker-1", "--grace-period=1")
    job.until(lambda _: job.pod_uids().get("worker-1") not in (None, before["worker-1"]), "a new worker")

    status = job.reaches("Succeeded")
    assert (status["retries"], status["attempt"]["number"], job.pod_uids()["chief-0"]) == (0, 1, before["chief-0"])
    assert float(re.search(r"final accuracy (\S+)", job.log())[1]) > 0.95
    last_line = job.space.layerwise("logs", job.name, "-n", job.space.name, "--tail", "1")
    assert last_line.splitlines() == job.log().splitlines()[-1:]
    assert job.comes_to_rest() == {"chief-0"}


def test_a_few_added_lines_fill_the_status_and_the_dashboard(convert_and_apply, release, tmp_path):
    job = convert_and_apply("reporting", epochs=5)
    status = job.reaches("Succeeded")
    assert status["step"] > 0 and status["loss"] < 0.5
    with release.scraped(tmp_path) as server:
        answers = run_queries(server, "job", namespace=job.space.name, job=job.name)
    for part in ("Forward", "Backward"):
        seconds = answers["Time by layer", part]
        assert seconds.keys() == {("hidden1",), ("hidden2",), ("hidden3",), ("logits",)}
        assert min(seconds.values()) > 0
