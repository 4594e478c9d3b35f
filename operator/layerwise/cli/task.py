"""One task of a distributed job, as a process."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from layerwise.api.errors import InputError, InterruptedRunError, LayerwiseError
from layerwise.api.job import TrainingJob
from layerwise.api.plan import Plan
from layerwise.api.report import Report, tagged_line
from layerwise.api.topology import Topology
from layerwise.cli.failure import print_error
from layerwise.cli.inspection import read_model_job
from layerwise_trainer.progress import Progress
from layerwise_trainer.runtime import load_tensorflow

# Under Kubernetes' default grace of 30 seconds.
_HOLD_ON_SECONDS = 25


def output_folder(job: TrainingJob, manifest: Path, given: Path | None) -> Path | None:
    if given is not None or (job.spec.output.discard and not job.spec.output.path):
        return given
    return manifest.parent / (job.spec.output.path or job.metadata.name or "output")


def on_stop_signal(handle: Callable[[], object]) -> None:
    """Call `handle` on the first SIGTERM or Ctrl-C. A second Ctrl-C ends the process at once."""

    def handler(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        handle()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def _print_report(report: Report) -> None:
    sys.stdout.write(tagged_line(report) + "\n")
    sys.stdout.flush()
    if report.phase in ("Succeeded", "Failed") and (log := os.environ.get("LAYERWISE_TERMINATION_LOG")):
        with suppress(OSError):  # the log line says the same
            Path(log).write_text(report.outcome(), encoding="utf-8")


def _exit(code: int) -> NoReturn:
    """Skips TensorFlow's teardown, which waits for peers that may be gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _fail(progress: Progress, error: LayerwiseError) -> NoReturn:
    progress.fail(error.cause, str(error))
    print_error(error)
    _exit(error.exit_code)


@contextmanager
def reporting() -> Iterator[Progress]:
    """Print reports for the operator. A failure inside is reported, and ends the process."""
    progress = Progress(_print_report)
    try:
        yield progress
    except LayerwiseError as error:
        _fail(progress, error)
    except Exception as error:
        traceback.print_exc()
        _fail(progress, LayerwiseError(f"{type(error).__name__}: {error}"))


def run_task(manifest: Path, plan_path: Path | None, output: Path | None) -> NoReturn:
    stop = threading.Event()
    on_stop_signal(stop.set)
    topology = Topology.from_environment()
    if topology.task.type == "chief":
        with reporting() as progress:
            _lead(manifest, topology, plan_path, output, progress, stop)
    else:
        _serve(manifest, topology, plan_path, stop)
    _exit(0)


def _lead(
    manifest: Path,
    topology: Topology,
    plan_path: Path | None,
    given: Path | None,
    progress: Progress,
    stop: threading.Event,
) -> None:
    def check() -> None:
        if stop.is_set():
            raise InterruptedRunError("the chief was asked to stop")
        progress.update()

    job = read_model_job(manifest)
    if plan_path is None:
        raise InputError("the chief needs --plan; `layerwise plan JOB --nodes NODES -o json` prints one")
    load_tensorflow()
    from layerwise_trainer.engine.chief import lead
    from layerwise_trainer.engine.remote import RemoteCluster
    from layerwise_trainer.loading import load_workload

    # The operator makes the final plan only once it knows on which nodes the pods are.
    while os.environ.get("LAYERWISE_WAIT_FOR_PLAN") and not plan_path.exists():
        check()
        time.sleep(0.2)
    plan = Plan.read(plan_path)
    cluster = RemoteCluster(topology, plan, check)
    cluster.watch(lambda error: None if progress.report.phase == "Succeeded" else _fail(progress, error))
    output = output_folder(job, manifest, given)
    lead(job, lambda: load_workload(job, manifest.parent), plan, cluster, output, progress, stop.is_set)
    cluster.finish()


def _serve(manifest: Path, topology: Topology, plan_path: Path | None, stop: threading.Event) -> None:
    read_model_job(manifest)
    tasks = Plan.read(plan_path).tasks_of(topology.task.type) if plan_path else []
    load_tensorflow(cores=next((task.cores for task in tasks if task.index == topology.task.index), None))
    from layerwise_trainer.engine.remote import TaskServer

    server = TaskServer(topology, manifest.parent)
    serving = threading.Thread(target=server.serve, daemon=True)
    serving.start()
    while serving.is_alive() and not stop.is_set():
        serving.join(0.2)
    if serving.is_alive():
        # The chief sees this, and saves a checkpoint, for which it needs this task.
        server.agent.stopping = True
        server.outlast_chief(_HOLD_ON_SECONDS)
    if not server.finished:
        _exit(1)
