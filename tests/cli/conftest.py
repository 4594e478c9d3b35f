import pytest

from tests.cli.cluster_jobs import NODE, Job, Terminal
from tests.controller.kubelet import stand_in_kubelet


@pytest.fixture(scope="module")
def kubelet(control_plane):
    with stand_in_kubelet(control_plane, reap=False) as kubelet:
        control_plane.request("POST", "/api/v1/nodes", kubelet.node(NODE))
        yield kubelet
        control_plane.request("DELETE", f"/api/v1/nodes/{NODE}")


@pytest.fixture
def job(control_plane, kubelet):
    return Job(control_plane, kubelet)


@pytest.fixture
def terminal(monkeypatch, capsys):
    return Terminal(monkeypatch, capsys)
