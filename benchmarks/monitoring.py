"""Times the cluster commands against a real API server, and a scrape of many jobs.

Run from the repository's root: python -m benchmarks.monitoring
"""

import argparse
import subprocess
import tempfile
import time
from statistics import median

from prometheus_client import CollectorRegistry, generate_latest

from layerwise.api.graph import Edge, Layer, LayerGraph
from layerwise.api.plan import LayerPlacement
from layerwise.api.report import LayerTiming, tagged_line
from layerwise.metrics import JobSeries
from tests.cli.cluster_jobs import COMMAND, NODE, Job
from tests.controller.kubelet import stand_in_kubelet
from tests.harness.control_plane import control_plane
from tests.metrics import documents


def job_documents(layers):
    names = [f"block{number}" for number in range(layers)]
    chain = [
        Layer(name=name, parameters=1000, forward_macs=10**6, inputs=[Edge(source=source, bytes=4096)])
        for name, source in zip(names, [None, *names], strict=False)
    ]
    placed = [LayerPlacement(name=name, mode="AllReduce", predicted_seconds=1e-4) for name in names]
    timed = [LayerTiming(name=name, forward_seconds=number / 7e6) for number, name in enumerate(names)]
    return {
        "graph": LayerGraph(parameters=1000 * layers, layers=chain),
        "plan": documents.plan().model_copy(update={"layers": placed}),
        "report": documents.report(layers=timed),
    }


def median_seconds(runs, action, *arguments, **options):
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        action(*arguments, **options)
        times.append(time.perf_counter() - started)
    return median(times)


def time_commands(runs):
    with control_plane() as plane, stand_in_kubelet(plane) as kubelet, tempfile.TemporaryDirectory() as folder:
        plane.request("POST", "/api/v1/nodes", kubelet.node(NODE))
        quietly = {"check": True, "stdout": subprocess.DEVNULL, "cwd": folder}
        print(f"--help: {median_seconds(runs, subprocess.run, [*COMMAND, '--help'], **quietly):.2f} s")
        for layers in (20, 5000):
            job, parts = Job(plane, kubelet), job_documents(layers)
            job.set_status(state="Running")
            job.add_record(**parts)
            job.add_pod("chief-0")
            # A kubelet keeps 10 MiB of a log. The lines of `logs` are asked for with their times.
            line = tagged_line(parts["report"])
            job.say("chief-0", *[f"2027-01-01T00:00:00Z {line}"] * (10 * 2**20 // len(line)), line)
            for name in ("status", "top", "logs", "report"):
                seconds = median_seconds(runs, subprocess.run, [*COMMAND, name, "net", *job.flags], **quietly)
                print(f"{name}, {layers} layers: {seconds:.2f} s")


def time_scrapes(runs):
    for jobs, layers in ((200, 20), (200, 200)):
        registry, series, parts = CollectorRegistry(), JobSeries(), job_documents(layers)
        registry.register(series)
        for number in range(jobs):
            series.update("team", f"job{number}", state="Running", restarts=0, **parts)
        count = sum(len(family.samples) for family in series.collect())
        seconds = median_seconds(runs, generate_latest, registry)
        print(f"scrape, {jobs} jobs of {layers} layers: {count:,} series, {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    time_commands(runs)
    time_scrapes(runs)
