import json
import subprocess
import sys
from pathlib import Path

from layerwise.api.manifest import read_objects
from layerwise.convert.documents import convert_objects, to_yaml
from tests.convert.tfjobs import FROM_A_CLUSTER, LISTED, role, tfjob

EXAMPLES = sorted((Path(__file__).parents[2] / "manifests/examples").glob("tfjob*.yaml"))


def convert(*items):
    command = [Path(sys.executable).with_name("layerwise"), "convert", "-"]
    return subprocess.run(command, input=json.dumps({"kind": "List", "items": items}), capture_output=True, text=True)


def test_the_api_server_accepts_what_the_pipeline_prints(control_plane, namespace):
    examples = [item for path in EXAMPLES for item in read_objects(path)]
    result = convert(LISTED, FROM_A_CLUSTER, tfjob(metadata={"generateName": "run-"}), *examples)
    assert result.returncode == 0, result.stderr

    control_plane.kubectl("create", "-n", namespace, "--validate=strict", "-f", "-", stdin=result.stdout)

    jobs = {job["metadata"]["name"] for job in control_plane.get("trainingjobs", "-n", namespace)["items"]}
    assert {"listed", "tuned-x7k2p", "parameter-server", "multi-worker"} < jobs
    assert len(jobs) == 3 + len(EXAMPLES)
    assert "import keras" in control_plane.get("configmap", "multi-worker-program", "-n", namespace)["data"]["train.py"]


def test_kubectl_reads_every_string_as_the_same_string(control_plane, namespace):
    words = ["yes", "No", "y", "on", "0755", "1e-3", "0x1F", "1_000", "1.", ".5", "null", "~", "", "2024-01-01", "1:30"]
    words += [".inf", "true", "a: b", "#", " padded ", "two\nlines\n", "tab\tand é", "=", "<<"]
    objects, _ = convert_objects([tfjob({"Worker": role({"args": words})})])

    control_plane.kubectl("apply", "-n", namespace, "-f", "-", stdin=to_yaml(objects))

    stored = control_plane.get("trainingjob", "mnist", "-n", namespace)
    assert stored["spec"]["workers"]["template"]["spec"]["containers"][0]["args"] == words


def test_one_refused_job_means_no_output_at_all():
    result = convert(tfjob(), tfjob(metadata={"name": "elastic"}, enableDynamicWorker=True))
    assert (result.returncode, result.stdout) == (2, "")
    assert "TFJob 'elastic': cannot carry over spec.enableDynamicWorker" in result.stderr
    assert "Traceback" not in result.stderr


def test_other_objects_pass_through_with_a_note_if_they_depend_on_tfjobs():
    claim = {"kind": "PersistentVolumeClaim", "metadata": {"name": "tfjob-data"}}
    service = {"kind": "Service", "spec": {"selector": {"training.kubeflow.org/job-name": "mnist"}}}
    objects, notes = convert_objects([claim, tfjob(), service])
    assert (objects[0], objects[1]["kind"], objects[2]) == (claim, "TrainingJob", service)
    assert notes == ["Service: passed through unchanged: check where it mentions training.kubeflow.org/job-name"]
