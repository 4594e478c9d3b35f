"""Where a step's time goes: as rows, as a diagnosis and as Prometheus series."""

from layerwise.metrics.job_series import JobSeries
from layerwise.metrics.operator_series import OperatorSeries

__all__ = ["JobSeries", "OperatorSeries"]
