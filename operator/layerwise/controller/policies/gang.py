"""Jobs that have only some of their pods must not wait for each other for ever.

The younger job lets go first, and the older takes the room. If that was not enough, the older lets go in turn, and
stays away for longer than the younger does, so that a job which can never fit shuts nobody out. A job that waits
alone keeps its pods for much longer, which gives an autoscaler time.
"""

from collections.abc import Iterable
from typing import NamedTuple

Seniority = tuple[str, str]
"""A job's creation time and UID. Lower is older."""


class Patience(NamedTuple):
    """In units of `Timing.gang_seconds`."""

    hold: float
    pause: float


def patience(own: Seniority, waiting: Iterable[Seniority]) -> Patience:
    """`waiting` are all jobs that lack nodes or quota."""
    has_rival = False
    for other in waiting:
        if other < own:
            return Patience(hold=1, pause=1)
        has_rival |= other != own
    return Patience(hold=2, pause=1.5) if has_rival else Patience(hold=15, pause=0.25)
