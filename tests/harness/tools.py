"""Pinned programs from conda-forge, installed on first use into the user's cache folder."""

import asyncio
import fcntl
import os
import shutil
from pathlib import Path

import pytest
import rattler

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerwise-tests"

_KUBERNETES = "1.34.3"
_PACKAGES = {
    f"kubernetes-client=={_KUBERNETES}": ["kubectl"],
    f"kubernetes-node=={_KUBERNETES}": ["kubelet", "kube-proxy"],
    f"kubernetes-server=={_KUBERNETES}": ["kube-apiserver", "kube-scheduler", "kube-controller-manager"],
    "etcd==3.4.16": ["etcd"],
    "coredns==1.8.4": ["coredns"],
    "kubernetes-helm==4.2.0": ["helm"],
    "prometheus==2.34.0": ["prometheus"],
}
_PACKAGE_OF = {program: package for package, programs in _PACKAGES.items() for program in programs}


def tool(name: str) -> Path:
    """The path of a program. conda-forge has no promtool or memcached, so those come from PATH."""
    if name not in _PACKAGE_OF:
        return _from_path(name)
    prefix = CACHE / _PACKAGE_OF[name].replace("==", "-")
    installed = prefix / "installed"
    if not installed.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not installed.exists():
                asyncio.run(_install(_PACKAGE_OF[name], prefix))
                installed.touch()
    return prefix / "bin" / name


async def _install(package: str, prefix: Path) -> None:
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=CACHE / "packages", show_progress=False)


def _from_path(name: str) -> Path:
    if found := shutil.which(name):
        return Path(found)
    message = f"{name} is not on PATH: install it with the system's package manager"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)
