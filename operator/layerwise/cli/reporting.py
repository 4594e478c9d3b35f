"""How a pod's process tells the operator of its progress and its end."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from layerwise.api.errors import LayerwiseError
from layerwise.api.report import Report, tagged_line
from layerwise.cli.failure import print_error
from layerwise_trainer.progress import Progress


def print_report(report: Report) -> None:
    sys.stdout.write(tagged_line(report) + "\n")
    sys.stdout.flush()
    if report.phase in ("Succeeded", "Failed") and (log := os.environ.get("LAYERWISE_TERMINATION_LOG")):
        with suppress(OSError):  # the log line says the same
            Path(log).write_text(report.outcome(), encoding="utf-8")


def exit_now(code: int) -> NoReturn:
    """Skips TensorFlow's teardown, which waits for peers that may be gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def report_failure(progress: Progress, error: LayerwiseError) -> None:
    progress.fail(error.cause, str(error))
    print_error(error)


@contextmanager
def reporting(send: Callable[[Report], None] = print_report) -> Iterator[Progress]:
    """A failure inside is reported, and ends the process."""
    progress = Progress(send)
    try:
        yield progress
    except Exception as error:
        if not isinstance(error, LayerwiseError):
            traceback.print_exc()
        failure = error if isinstance(error, LayerwiseError) else LayerwiseError(f"{type(error).__name__}: {error}")
        report_failure(progress, failure)
        exit_now(failure.exit_code)
