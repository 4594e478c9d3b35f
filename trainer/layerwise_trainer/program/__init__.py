"""A few lines for a job that runs its own program: progress and per-layer times, and balanced servers."""

from layerwise_trainer.program.placement import balance_variables
from layerwise_trainer.program.reporter import ReportCallback, Reporter

__all__ = ["ReportCallback", "Reporter", "balance_variables"]
