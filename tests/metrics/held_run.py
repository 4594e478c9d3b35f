"""`layerwise`, except that a run waits for a line of input once it has exported its last report."""

from layerwise.cli.main import main
from layerwise.metrics import JobSeries

_update = JobSeries.update


def _update_and_hold(self, *job, report, **rest):
    _update(self, *job, report=report, **rest)
    if report.phase == "Succeeded":
        print("held", flush=True)
        input()


if __name__ == "__main__":
    JobSeries.update = _update_and_hold
    main()
