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


def patience(own: Seniority, waiting: Iterable[Seniority], *, holds_little: bool = False) -> Patience:
    """`waiting` are all jobs that lack nodes or quota."""
    hold, pause = 15.0, 0.25
    for other in waiting:
        if other < own:
            hold, pause = 1, 1
            break
        if other != own:
            hold, pause = 2, 1.5
    return Patience(hold * 10 if holds_little else hold, pause)
