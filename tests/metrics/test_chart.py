import json
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from ruamel.yaml import YAML

from layerwise.metrics import JobSeries, OperatorSeries
from tests.harness.tools import tool
from tests.metrics.queries import DASHBOARDS

EVERYTHING = (
    "monitoring.alerts.enabled=true",
    "monitoring.serviceMonitor.enabled=true",
    "monitoring.serviceMonitor.labels.release=prometheus",
    "monitoring.dashboards.namespace=grafana",
)


@cache
def _render(*settings):
    command = [tool("helm"), "template", "layerwise", DASHBOARDS.parent, "--namespace=ops"]
    text = subprocess.check_output([*command, *(f"--set={setting}" for setting in settings)], text=True)
    # The CRD is most of the text, and slow to parse.
    parts = [part for part in text.split("\n---\n") if "kind: CustomResourceDefinition" not in part]
    return [item for part in parts if (item := YAML(typ="safe").load(part + "\n"))]


def _of_kind(kind, *settings):
    return [item for item in _render(*settings) if item["kind"] == kind]


def test_promtool_passes_the_alert_tests(tmp_path):
    (rules,) = _of_kind("PrometheusRule", *EVERYTHING)
    (tmp_path / "rules.json").write_text(json.dumps(rules["spec"]))
    shutil.copy(Path(__file__).with_name("alerts.yaml"), tmp_path)
    for arguments in (["check", "rules", "rules.json"], ["test", "rules", "alerts.yaml"]):
        result = subprocess.run([tool("promtool"), *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_the_alerts_use_series_that_exist():
    (rules,) = _of_kind("PrometheusRule", *EVERYTHING)
    used = {name.removesuffix("_total") for name in re.findall(r"layerwise_\w+", json.dumps(rules["spec"]))}
    assert used and used <= {family.name for series in (JobSeries(), OperatorSeries()) for family in series.collect()}


def test_the_sidecar_gets_each_dashboard_unchanged():
    maps = [item for item in _of_kind("ConfigMap", *EVERYTHING) if "grafana_dashboard" in item["metadata"]["labels"]]
    assert {item["metadata"]["namespace"] for item in maps} == {"grafana"}
    shipped = {key: text for item in maps for key, text in item["data"].items()}
    assert shipped == {f"layerwise-{path.name}": path.read_text() for path in DASHBOARDS.glob("*.json")}


def test_the_service_monitor_leads_to_the_operators_port():
    (monitor,), (service,), (deployment,) = (
        _of_kind(kind, *EVERYTHING) for kind in ("ServiceMonitor", "Service", "Deployment")
    )
    pod, (port,) = deployment["spec"]["template"], service["spec"]["ports"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == port["name"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert port["targetPort"] in [entry["name"] for entry in pod["spec"]["containers"][0]["ports"]]
    assert "prometheus.io/scrape" not in (pod["metadata"].get("annotations") or {})


def test_by_default_the_pods_are_annotated_and_no_other_operators_resources_are_needed():
    (deployment,) = _of_kind("Deployment")
    pod = deployment["spec"]["template"]
    annotations = pod["metadata"]["annotations"]
    assert annotations["prometheus.io/scrape"] == "true"
    assert int(annotations["prometheus.io/port"]) == pod["spec"]["containers"][0]["ports"][0]["containerPort"]
    assert not [item for item in _render() if "coreos" in item["apiVersion"]]
