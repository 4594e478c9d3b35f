"""Any Kubernetes cluster, driven as a user drives it."""

import json
import os
import secrets
import subprocess
from typing import Any

from tests.harness.tools import CACHE, tool


class CommandError(Exception):
    """kubectl or helm failed. The message is what it printed."""


class Cluster:
    def __init__(self, kubeconfig: str | os.PathLike[str]) -> None:
        self.kubeconfig = kubeconfig

    @property
    def env(self) -> dict[str, str]:
        """The environment of a process that uses this cluster."""
        return {**os.environ, "KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(CACHE / "kubectl")}

    def kubectl(self, *arguments: object, stdin: str | None = None) -> str:
        return self._run("kubectl", arguments, stdin)

    def helm(self, *arguments: object) -> str:
        return self._run("helm", arguments, None)

    def get(self, *arguments: object) -> Any:
        """What `kubectl get` returns, decoded."""
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def apply(self, namespace: str, *objects: dict[str, Any]) -> None:
        self.kubectl("apply", "-n", namespace, "-f", "-", stdin="\n".join(map(json.dumps, objects)))

    def new_namespace(self, pod_security: str = "restricted") -> str:
        """A namespace that enforces a Pod Security level."""
        name = f"test-{secrets.token_hex(4)}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": pod_security}}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        self.kubectl("create", "--raw", "/api/v1/namespaces", "-f", "-", stdin=json.dumps(namespace))
        return name

    def _run(self, program: str, arguments: tuple[object, ...], stdin: str | None) -> str:
        command = [str(tool(program)), *map(str, arguments)]
        result = subprocess.run(command, input=stdin or "", capture_output=True, text=True, env=self.env)
        if result.returncode:
            raise CommandError(result.stderr or result.stdout)
        return result.stdout
