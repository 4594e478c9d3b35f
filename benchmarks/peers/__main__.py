"""Train one network with each contender in turn, on the same cores and links, and compare the medians.

Each worker is pinned to a core of its own. The server and the chief get no further cores: they share the workers'.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.peers.settings import LEARNING_RATE, RESULT_TAG, WORKS, Trial
from benchmarks.testbed import ROOT, Host, TaskName, Testbed, node_object, run_layerwise, tasks
from layerwise.api.graph import LayerGraph
from layerwise.api.manifest import read_job
from layerwise.api.plan import Plan
from layerwise.planner import make_plan
from layerwise.planner.nodes import local_labels, read_node

Hosts = dict[TaskName, Host]


def write_manifest(trial: Trial, folder: Path, steps: int) -> Path:
    optimizer = {"name": "sgd", "learningRate": LEARNING_RATE, "momentum": trial.momentum}
    spec = {
        "model": {"factory": "benchmarks.peers.works:build", "args": {"work": trial.work}},
        "data": {"format": "synthetic", "examples": trial.batch_size * steps},
        "training": {"batchSize": trial.batch_size, "steps": steps, "optimizer": optimizer},
        "workers": {"replicas": trial.workers},
        "parameterServers": {"replicas": 1},
        "output": {"discard": True},
    }
    manifest = {
        "apiVersion": "layerwise.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": "peers"},
        "spec": spec,
    }
    (folder / "job.json").write_text(json.dumps(manifest))
    return folder / "job.json"


def plan_automatically(trial: Trial, link_mbps: float, folder: Path) -> Plan:
    manifest = write_manifest(trial, folder, 100)
    command = [sys.executable, "-m", "layerwise", "inspect", str(manifest), "-o", "json"]
    graph = LayerGraph.parse(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}), "inspect")
    # One node more than the workers and the server need, for the chief, as in the other strategy that has one.
    nodes = [read_node(node_object(f"host-{n}", 1, link_mbps, local_labels())) for n in range(trial.workers + 2)]
    return make_plan(read_job(manifest), graph, nodes)


def layerwise(trial: Trial, plan: Plan, folder: Path, hosts: Hosts) -> float:
    steps = 2 + max(4, math.ceil(trial.seconds / plan.predicted.step_seconds))
    return run_layerwise(write_manifest(trial, folder, steps), plan, hosts).examples_per_second or 0


def peer(trial: Trial, roles: tuple[str, ...], module: str, variant: str, hosts: Hosts) -> float:
    own = {name: host for name, host in hosts.items() if name[0] in roles}
    with tasks(own, sys.executable, "-m", f"benchmarks.peers.{module}", json.dumps(trial), variant) as started:
        for line in started[roles[0], 0].stdout or ():
            if line.startswith(RESULT_TAG):
                return float(line.removeprefix(RESULT_TAG))
        raise RuntimeError(f"{module} {variant} ended without a result")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--work", choices=WORKS, default="alexnet")
    parser.add_argument("--batch", type=int, default=64, help="the global batch size")
    parser.add_argument("--link-mbps", type=float, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="how long each run is measured for")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="layerwise, parameter-server, mirrored or ddp")
    options = parser.parse_args()
    trial = Trial(options.work, options.batch, 2, options.seconds)
    cores = sorted(os.sched_getaffinity(0))[: trial.workers]
    with tempfile.TemporaryDirectory() as folder, Testbed() as bed:
        plan = plan_automatically(trial, options.link_mbps, Path(folder))
        moved = [f"{layer.name} {layer.mode}" for layer in plan.layers if layer.mode != "AllReduce"]
        print(
            f"Auto: {plan.micro_batches} micro-batch(es); {', '.join(moved[:12]) or 'every layer AllReduce'}",
            flush=True,
        )
        hosts = {("worker", index): bed.add_host([core], options.link_mbps) for index, core in enumerate(cores)}
        hosts |= {(role, 0): bed.add_host(cores, options.link_mbps) for role in ("ps", "chief")}
        contenders: dict[str, Callable[[Hosts], float]] = {
            "layerwise": partial(layerwise, trial, plan, Path(folder)),
            "parameter-server": partial(peer, trial, ("chief", "worker", "ps"), "tensorflow_peers", "parameter-server"),
            "mirrored": partial(peer, trial, ("worker",), "tensorflow_peers", "mirrored"),
            "ddp": partial(peer, trial, ("worker",), "torch_peer", ""),
        }
        rates: dict[str, list[float]] = {name: [] for name in options.only or contenders}
        for number in range(options.rounds):
            for name, found in rates.items():
                found.append(contenders[name](hosts))
                print(f"round {number + 1}: {name} {found[-1]:.1f} examples/s", flush=True)
    medians = {name: statistics.median(found) for name, found in rates.items()}
    print(f"\n{options.work}, global batch {options.batch}, {options.link_mbps:g} Mbit/s. Examples/s: median (range)")
    for name, found in rates.items():
        print(f"  {name:18}{medians[name]:10.1f} ({min(found):.1f} to {max(found):.1f})")
    ours = medians.pop("layerwise", None)
    if ours and medians:
        print(f"Layerwise is {ours / max(medians.values()):.2f}x the fastest peer.")


if __name__ == "__main__":
    main()
