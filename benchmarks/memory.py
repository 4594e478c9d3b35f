"""Each task's peak memory beside the plan's prediction: `python -m benchmarks.memory [WORK...]`, as root.

A job trains a few steps, validates, and saves its checkpoint and model. The recommender then also resumes.
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.jobs import write_manifest
from benchmarks.peers.contenders import add_hosts, plan_automatically, spec_of
from benchmarks.peers.settings import Trial
from benchmarks.testbed import Testbed, layerwise_job
from layerwise.api.figures import MIB

_BATCHES = {"alexnet": 256, "vgg16": 16, "resnet50": 16, "mobilenetv2": 32, "transformer": 64, "recommender": 4096}
_SPLIT = {"overrides": [{"layer": "embedding", "mode": "Hosted", "split": True}]}


def measure(trial: Trial, folder: Path, steps: int, servers: int = 1) -> str:
    spec = spec_of(trial, servers) | ({"placement": _SPLIT} if servers > 1 else {})
    spec["training"]["steps"] = steps
    manifest = write_manifest(spec, folder / "job.json")
    plan = plan_automatically(manifest, trial.link_mbps)
    with Testbed() as bed:
        hosts = add_hosts(bed, trial, ["chief"] + ["ps"] * servers)
        with layerwise_job(manifest, plan, hosts, "--output", folder / "output") as job:
            job.wait_for(lambda report: report.phase == "Succeeded")
            peaks = {name: os.wait4(process.pid, 0)[2].ru_maxrss * 1024 for name, process in job.processes.items()}
    cells = []
    for role in ("chief", "worker", "ps"):
        pairs = [(peaks[role, task.index], task.memory_bytes) for task in plan.tasks_of(role)]
        peak, predicted = max(pairs, key=lambda pair: pair[0] / pair[1])
        cells.append(f"{peak / MIB:,.0f} of {predicted / MIB:,.0f} ({peak / predicted:.2f})")
    return " | ".join(cells)


def main() -> None:
    print("| Work, batch | Chief | Worker | Server |\n|---|---:|---:|---:|")
    for work in sys.argv[1:] or _BATCHES:
        trial = Trial(work, _BATCHES[work], 10_000)
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {work}, {trial.batch_size} | {measure(trial, Path(folder), 3)} |", flush=True)
            if work == "recommender":
                print(f"| resumed, split over two servers | {measure(trial, Path(folder), 6, 2)} |", flush=True)


if __name__ == "__main__":
    main()
