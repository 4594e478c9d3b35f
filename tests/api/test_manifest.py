import pytest

from layerwise.api.errors import InputError
from layerwise.api.manifest import read_job, read_objects

JOB = """\
apiVersion: layerwise.dev/v1alpha1
kind: TrainingJob
metadata: {name: digits}
spec:
  model: {name: softmax}
  data: {name: mnist-sample}
  training: {optimizer: {learningRate: 1e-3}}
"""


@pytest.mark.parametrize(
    "content",
    [
        JOB.encode(),
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.encode("utf-16"),
        f"---\nkind: ConfigMap\n---\n# nothing\n---\n{JOB}---\n".encode(),
    ],
    ids=["plain", "windows", "powershell", "several-documents"],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "job.yaml").write_bytes(content)
    assert read_job(tmp_path / "job.yaml").spec.training.optimizer.learning_rate == 0.001


def test_scalars_mean_what_they_mean_to_kubectl(tmp_path):
    (tmp_path / "a.yaml").write_text("a: [1e-3, 0644, 0x1f, 1_000, yes, off, 2024-01-01, 12:30, 1.2.3, ~, .5]")
    assert read_objects(tmp_path / "a.yaml") == [
        {"a": [0.001, 420, 31, 1000, True, False, "2024-01-01", "12:30", "1.2.3", None, 0.5]}
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JOB.replace("optimizer", "optimiser"), "spec.training: unknown field 'optimiser' .did you mean 'optimizer'"),
        (JOB.replace("1e-3", "-1"), "spec.training.optimizer.learningRate: Input should be greater than 0, got -1"),
        (JOB + "  data: {name: mnist}\n", "line 8: 'data' is given twice"),
        (JOB.replace("  data", "\tdata"), "not valid YAML: line 6"),
        (JOB.replace("TrainingJob", "TFJob"), "expected one object of kind TrainingJob, found TFJob"),
        (f"{JOB}---\n{JOB}", "found TrainingJob, TrainingJob"),
        ("", "found nothing"),
        ("just words", "expected Kubernetes objects"),
    ],
)
def test_a_bad_manifest_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "job.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        read_job(tmp_path / "job.yaml")
