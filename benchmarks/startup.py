"""ResNet50's time to the first step, with 2 workers and with 8: `python -m benchmarks.startup`, as root."""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.jobs import write_manifest
from benchmarks.peers.contenders import add_hosts, plan_automatically, spec_of
from benchmarks.peers.settings import Trial
from benchmarks.testbed import Testbed, layerwise_job


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    print(
        "| Workers | Seconds to the first step | CPU seconds: the chief | A worker | All tasks |\n" + "|---:" * 5 + "|"
    )
    for workers in (2, 8):
        trial = Trial("resnet50", 16, workers=workers)
        with tempfile.TemporaryDirectory() as folder, Testbed() as bed:
            manifest = write_manifest(spec_of(trial), Path(folder, "job.json"))
            plan, hosts = plan_automatically(manifest, trial.link_mbps), add_hosts(bed, trial, ["chief", "ps"])
            began = time.time()
            with layerwise_job(manifest, plan, hosts) as job:
                seconds = job.wait_for(lambda report: report.steps).time - began
                spent = {name: cpu_seconds(process.pid) for name, process in job.processes.items()}
        figures = seconds, spent["chief", 0], spent["worker", 1], sum(spent.values())
        print(f"| {workers} | {' | '.join(f'{figure:.1f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
