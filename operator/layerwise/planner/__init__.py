"""Pure functions from a job, its LayerGraph and the nodes to a Plan."""

from layerwise.planner.cluster import NoFitError
from layerwise.planner.planning import make_plan, provisional_plan
from layerwise.planner.profile import Profile

__all__ = ["NoFitError", "Profile", "make_plan", "provisional_plan"]
