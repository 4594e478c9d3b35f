"""Jobs in chosen states on a real API server, whose pods' logs come from a stand-in for the kubelet."""

import base64
import gzip
import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from layerwise.api import names
from layerwise.cli.main import main

NODE = "log-node"
COMMAND = [sys.executable, "-m", "layerwise"]


class Job:
    """The TrainingJob `net`, with the children that the operator would give it."""

    def __init__(self, control_plane, kubelet):
        self.plane, self._kubelet = control_plane, kubelet
        self.namespace = control_plane.new_namespace("baseline")
        self._core = f"/api/v1/namespaces/{self.namespace}"
        self._jobs = f"/apis/layerwise.dev/v1alpha1/namespaces/{self.namespace}/trainingjobs"
        self.flags = ["--kubeconfig", str(control_plane.kubeconfig), "-n", self.namespace]
        spec = {"model": {"name": "cnn"}, "data": {"format": "synthetic"}, "output": {"discard": True}}
        kind = {"apiVersion": "layerwise.dev/v1alpha1", "kind": "TrainingJob"}
        job = control_plane.request("POST", self._jobs, kind | {"metadata": {"name": "net"}, "spec": spec})
        self._owner = kind | {"name": "net", "uid": job["metadata"]["uid"]}

    def set_status(self, **status):
        self.plane.request("PATCH", f"{self._jobs}/net/status", {"status": status})

    def add_record(self, graph=None, plan=None, report=None, *, owned=True):
        documents = {names.GRAPH_KEY: graph, names.PLAN_KEY: plan, names.REPORT_KEY: report}
        files = {
            key: base64.b64encode(gzip.compress(document.model_dump_json().encode())).decode()
            for key, document in documents.items()
            if document
        }
        metadata = {"name": names.record_name("net"), "ownerReferences": [self._owner] * owned}
        self.plane.request("POST", f"{self._core}/configmaps", {"metadata": metadata, "binaryData": files})

    def add_pod(self, task, **status):
        role, index = task.split("-")
        metadata = {
            "name": f"net-{task}",
            "labels": {names.JOB_LABEL: "net", names.ROLE_LABEL: role, names.INDEX_LABEL: index},
            "annotations": {names.MAIN_CONTAINER_ANNOTATION: "main"},
            "ownerReferences": [self._owner],
        }
        spec = {"nodeName": NODE, "containers": [{"name": name, "image": "none"} for name in ("sidecar", "main")]}
        self.plane.request("POST", f"{self._core}/pods", {"metadata": metadata, "spec": spec})
        self.plane.request("PATCH", f"{self._core}/pods/net-{task}/status", {"status": {"phase": "Running"} | status})

    def add_event(self, reason, message):
        subject = self._owner | {"namespace": self.namespace}
        event = {"metadata": {"generateName": "net-"}, "involvedObject": subject, "type": "Warning"}
        self.plane.request("POST", f"{self._core}/events", event | {"reason": reason, "message": message})

    def say(self, task, *lines):
        for line in lines:
            self._kubelet.print(self.namespace, f"net-{task}", line)

    def end_log(self, task):
        self._kubelet.logs[self.namespace, f"net-{task}"] = []

    @contextmanager
    def start(self, *arguments, **options):
        """The command in a process of its own."""
        with subprocess.Popen([*COMMAND, *arguments, *self.flags], **options) as process:
            try:
                yield process
            finally:
                process.kill()


class Terminal:
    """Runs the command in this process, as the shell would."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def run(self, *arguments, code=0):
        """What it printed: on standard output, or after a failure on standard error."""
        self._monkeypatch.setenv("COLUMNS", "250")
        self._monkeypatch.setattr(sys, "argv", ["layerwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = self._capsys.readouterr()
        assert (stop.value.code or 0) == code, printed
        return printed.err if code else printed.out

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "-o", "json"))
