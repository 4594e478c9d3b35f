import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import tensorflow as tf
from prometheus_client import CollectorRegistry, start_http_server

from layerwise.api.report import REPORT_TAG, Report
from layerwise.metrics import JobSeries
from layerwise_trainer.program import balance_variables
from tests.metrics.prometheus import prometheus
from tests.metrics.queries import check_job_dashboards


def test_a_parameter_server_program_is_balanced_and_fills_the_dashboard(tmp_path):
    program = Path(__file__).with_name("parameter_server_program.py")
    result = subprocess.run(["unshare", "-rn", sys.executable, program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    lines = dict(line.split(" ", 1) for line in result.stdout.splitlines() if " " in line)

    def held(key):
        totals = Counter()
        for server, size in json.loads(lines[key]):
            totals[server] += size
        return totals

    # In turn, every kernel lands on server 0 or 2. Balanced, the largest has a server to itself.
    assert max(held("weights-stock").values()) == 512 * 1024 + 512 * 512 + 512 * 256
    assert max(held("weights-balanced").values()) == 512 * 1024
    assert lines["slots-balanced"] == lines["weights-balanced"]

    report = Report.parse(lines[REPORT_TAG.strip()], "the last report")
    assert [layer.name for layer in report.layers] == [f"fc{number}" for number in range(1, 7)]
    assert all(layer.forward_seconds and layer.backward_seconds and layer.update_seconds for layer in report.layers)

    series, registry = JobSeries(), CollectorRegistry()
    series.update("team", "own", state="Running", restarts=0, graph=None, plan=None, report=report)
    registry.register(series)
    exporter, _ = start_http_server(0, "127.0.0.1", registry)
    with exporter, prometheus(tmp_path, [f"127.0.0.1:{exporter.server_port}"]) as server:
        check_job_dashboards(server, "team", "own", report=report, plan=None, graph=None, state="Running")
        exporter.shutdown()


def test_balancing_another_strategy_is_refused():
    with pytest.raises(TypeError, match="ParameterServerStrategy, got OneDeviceStrategy"):
        balance_variables(tf.distribute.OneDeviceStrategy("/cpu:0"))
