"""The search for the best team, assignment, micro-batches and shares.

Seeds and local moves find a good plan quickly. Branch and bound then finds the best one, or shows that this is it.
It has a budget of work rather than of time, so the same input always gives the same plan.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from layerwise.planner import loads as column
from layerwise.planner.choices import UNDECIDED, Bools, Codes, Floats
from layerwise.planner.cluster import Cluster, Seat, Team
from layerwise.planner.cost import least_seconds
from layerwise.planner.layout import Layout, lay_out, price_of, rates_of
from layerwise.planner.loads import Model
from layerwise.planner.scoring import Scorer
from layerwise.planner.seeds import hosting_candidates, neighbours, seed_assignments
from layerwise.planner.teams import Counts, LineUp, every_team, line_ups, take_seats

THRIFT = 0.25
"""A plan's score is its step time times its price to this power, so twice the hardware must be 19% faster."""

_MOST_TEAMS = 160
_MOST_PROOF_ROWS = 120_000
_MOST_PROOF_UNITS = 32
_ROWS_AT_ONCE = 2048
_MOST_MOVE_CELLS = 6_000_000
_POLISHED = 4
_LADDER = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class Problem:
    model: Model
    cluster: Cluster
    batch: int
    counts: Counts
    micro_batches: Sequence[int]

    def scorer(self, layout: Layout, micro_batches: int | None = None) -> Scorer:
        options = [count for count in self.micro_batches if count * len(layout.workers) <= self.batch]
        # Without a server there is nothing for micro-batches to overlap with.
        options = [micro_batches] if micro_batches else options if layout.servers else options[:1]
        return Scorer(layout, self.batch, options, self.model.input_bytes)

    def layout(self, team: Team) -> Layout | None:
        """None if the nodes do not admit the team and a chief."""
        if not all(self.cluster.admits(kind, claims) for (kind, _), claims in team.claims().items()):
            return None
        seats = self.cluster.chief_seats(team)
        return lay_out(self.cluster, self.model.graph, team, seats[0]) if seats else None


class Candidate(NamedTuple):
    score: float
    seconds: float
    scorer: Scorer
    codes: Codes
    micro_batches: int


class Miss(NamedTuple):
    """An assignment that does not fit."""

    short_bytes: float
    scorer: Scorer
    codes: Codes


class Search:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.model = problem, problem.model
        self.best: Candidate | None = None
        self.nearest_miss: Miss | None = None
        self.proven = False
        self._scorers: dict[Team, Scorer] = {}
        self._ranks: dict[Team, tuple[float, float]] = {}
        self._contenders: list[Candidate] = []
        self._seeds: dict[tuple[float, ...], tuple[Codes, Floats]] = {}

    def run(self, fixed: Layout | None = None) -> None:
        """`fixed` is the only layout to consider, where the pods already exist."""
        teams = [fixed.team] if fixed else every_team(self.problem.cluster, self.problem.counts, _MOST_TEAMS)
        if teams is None:
            self._walk_line_ups()
        for team in teams or ():
            self._try(team, fixed)
        self._polish()
        self.proven = self._prove() and teams is not None

    @property
    def _score_to_beat(self) -> float:
        return self.best.score if self.best else math.inf

    def _consider(self, scorer: Scorer, codes: Codes, loads: Floats, score: float) -> Candidate | None:
        """The best of some assignments if it beats `score`. It also becomes the best so far if it is that."""
        weight = price_of(scorer.layout.team) ** THRIFT
        found = scorer.fastest(loads, score / weight)
        if found is None:
            return None
        candidate = Candidate(found.seconds * weight, found.seconds, scorer, codes[found.row], found.micro_batches)
        if candidate.score < self._score_to_beat * (1 - 1e-9):
            self.best = candidate
        return candidate

    @cached_property
    def _hosting(self) -> Bools:
        return hosting_candidates(self.model)

    @cached_property
    def _macs(self) -> float:
        return float(self.model.work[:, :, column.MACS].sum()) * self.problem.batch

    def _bound(self, team: Team) -> float:
        """A score that the team cannot beat: all its devices busy with nothing but products, all the time."""
        seats = (*team.workers, *team.servers)
        half = self.model.graph.half_precision
        speed = sum(1 / rates_of(s.kind, s.gpu, s.cores or s.node.cores, half=half).mac for s in seats)
        return float((least_seconds(len(seats)) + self._macs / speed) * price_of(team) ** THRIFT)

    def _try(self, team: Team, fixed: Layout | None = None) -> tuple[float, float]:
        """Scores the seeds on a team. Returns its rank: the memory that it lacks, then its score."""
        if team in self._ranks:
            return self._ranks[team]
        rank = self._ranks[team] = math.inf, math.inf
        layout = fixed or (self.problem.layout(team) if self._bound(team) < self._score_to_beat else None)
        if layout is None:
            return rank
        scorer = self._scorers[team] = self.problem.scorer(layout)
        codes, loads = self._seeds_for(team.servers)
        if found := self._consider(scorer, codes, loads, self._score_to_beat * 1.3):
            self._contenders.append(found)
            rank = 0, found.score
        elif self.best is None:
            rank = self._note_miss(scorer, codes, loads), math.inf
        self._ranks[team] = rank
        return rank

    def _note_miss(self, scorer: Scorer, codes: Codes, loads: Floats) -> float:
        short = scorer.memory.shortfalls(loads).sum(axis=1)
        if self.nearest_miss is None or short.min() < self.nearest_miss.short_bytes:
            self.nearest_miss = Miss(float(short.min()), scorer, codes[short.argmin()])
        return float(short.min())

    def _seeds_for(self, servers: Sequence[Seat]) -> tuple[Codes, Floats]:
        sizes = [seat.gpu.memory_mib * 2.0**20 if seat.gpu else seat.node.free["memory"] + 1 for seat in servers]
        capacities = tuple(max(0.1, round(size / max(sizes), 1)) for size in sizes)
        if capacities not in self._seeds:
            codes = seed_assignments(self.model, self._hosting if servers else np.empty(0, dtype=bool), capacities)
            self._seeds[capacities] = codes, self.model.loads(codes, len(servers))
        return self._seeds[capacities]

    def _walk_line_ups(self) -> None:
        """Too many teams to list: vary the servers and the workers in turn, until neither helps."""
        cluster, counts, half = self.problem.cluster, self.problem.counts, self.model.graph.half_precision
        for_workers = line_ups(cluster, "worker", half=half)
        if not for_workers:
            return
        best: tuple[tuple[float, float], LineUp, int, tuple[Seat, ...]]
        best = (math.inf, math.inf), for_workers[0], counts["worker"].start, ()

        def visit(line_up: LineUp, sizes: Iterable[int], servers: tuple[Seat, ...]) -> None:
            nonlocal best
            seats = take_seats(cluster, line_up, "worker", counts, Team((), servers))
            workers: tuple[Seat, ...] = ()
            for size in sizes:
                if len(servers) not in counts["ps"] or self._is_hopeless(size + len(servers)):
                    break
                workers += tuple(islice(seats, size - len(workers)))
                if len(workers) in counts["worker"] and (rank := self._try(Team(workers, servers))) < best[0]:
                    best = rank, line_up, len(workers), servers

        def servers_of(line_up: LineUp, size: int) -> tuple[Seat, ...]:
            return tuple(islice(take_seats(cluster, line_up, "ps", counts, Team((), ())), size))

        worker_sizes, server_sizes = _rungs(counts["worker"]), _rungs(counts["ps"])
        for line_up in for_workers:
            visit(line_up, worker_sizes, ())
        fewest = max(1, counts["ps"].start)
        for_servers: list[LineUp] = []
        if fewest in counts["ps"] and not self._is_hopeless(counts["worker"].start + fewest):
            for_servers = line_ups(cluster, "ps", half=half)
        # A server may pay only with more workers than were worth having without one.
        for line_up in for_servers[:1] + [each for each in for_servers if each.offers[0].gpu is None][:1]:
            visit(best[1], worker_sizes, servers_of(line_up, fewest))
        for _ in range(3):
            before = best
            for line_up in for_servers:
                previous, worse = (math.inf, math.inf), 0
                for size in (size for size in server_sizes if size):
                    servers = servers_of(line_up, size)
                    workers = tuple(
                        islice(take_seats(cluster, before[1], "worker", counts, Team((), servers)), before[2])
                    )
                    if len(servers) not in counts["ps"] or len(workers) not in counts["worker"]:
                        break
                    if (rank := self._try(Team(workers, servers))) < best[0]:
                        best = rank, before[1], len(workers), servers
                    worse = 0 if rank < previous else worse + 1
                    previous = min(previous, rank)
                    if worse == 2 and size >= len(best[3]) and self.best:
                        break
            for line_up in for_workers:
                visit(line_up, worker_sizes, best[3] or (servers_of(for_servers[0], fewest) if for_servers else ()))
            visit(best[1], [size for size in range(best[2] - 3, best[2] + 4) if size in counts["worker"]], best[3])
            if best == before:
                break

    def _is_hopeless(self, tasks: int) -> bool:
        return bool(least_seconds(tasks) * tasks**THRIFT >= self._score_to_beat)

    def _polish(self) -> None:
        """Applies the best local move until none helps: first to make a plan fit, then to speed up the leaders."""
        cells = 0
        while self.best is None and (miss := self.nearest_miss) and cells < _MOST_MOVE_CELLS:
            codes, loads = self._moves(miss.scorer, miss.codes)
            cells += codes.size + loads.size
            if found := len(codes) and self._consider(miss.scorer, codes, loads, math.inf):
                self._contenders.append(found)
            elif not len(codes) or self._note_miss(miss.scorer, codes, loads) >= miss.short_bytes:
                break
        leaders = sorted(self._contenders, key=lambda candidate: candidate.score)
        with_servers = [each for each in leaders if each.scorer.layout.servers and each.score < 1.3 * leaders[0].score]
        cells = 0
        for leader in with_servers[:_POLISHED]:
            current: Candidate | None = leader
            while current and cells < _MOST_MOVE_CELLS + 4000 * self.model.units:
                codes, loads = self._moves(leader.scorer, current.codes)
                cells += codes.size + loads.size + 200 * len(codes) * len(leader.scorer.cost.counts)
                current = (
                    self._consider(leader.scorer, codes, loads, current.score * (1 - 1e-4)) if len(codes) else None
                )

    def _moves(self, scorer: Scorer, codes: Codes) -> tuple[Codes, Floats]:
        servers = len(scorer.layout.servers)
        moved = neighbours(self.model, codes, servers)
        return moved, self.model.loads(moved, servers)

    def _prove(self) -> bool:
        """Branch and bound over every assignment on every team tried. False if the budget runs out."""
        scorers = [scorer for team, scorer in self._scorers.items() if team.servers]
        if scorers and self.model.units > _MOST_PROOF_UNITS:
            return False
        rows = 0
        weight = self.model.hosted(column.HELD) + self.model.hosted(column.MACS)
        order = np.argsort(-weight, kind="stable").tolist()
        for scorer in sorted(scorers, key=lambda scorer: self._ranks[scorer.layout.team]):
            team, servers = scorer.layout.team, len(scorer.layout.servers)
            if self._bound(team) >= self._score_to_beat:
                continue
            stack = [(0, np.full((1, self.model.units), UNDECIDED, dtype=np.int16))]
            while stack:
                depth, codes = stack.pop()
                # Several levels at a time, since an array of a few rows costs as much as one of a hundred.
                while True:
                    options = self.model.choices.codes(order[depth], servers)
                    codes = codes.repeat(len(options), axis=0)
                    codes[:, order[depth]] = np.tile(options, len(codes) // len(options))
                    depth += 1
                    if depth == len(order) or len(codes) > 64:
                        break
                rows += (len(codes) + 100) * (servers + len(scorer.cost.counts)) // 2
                if rows > _MOST_PROOF_ROWS:
                    return False
                loads = self.model.loads(codes, servers)
                if depth < len(order):
                    codes = codes[scorer.can_beat(loads, self._score_to_beat / price_of(team) ** THRIFT)]
                    step = max(1, _ROWS_AT_ONCE // (2 * servers + 1))
                    stack += [(depth, codes[start : start + step]) for start in range(0, len(codes), step)]
                elif not self._consider(scorer, codes, loads, self._score_to_beat) and self.best is None:
                    self._note_miss(scorer, codes, loads)
        return True


def _rungs(sizes: range) -> list[int]:
    return sorted({sizes.start, sizes[-1], *(size for size in _LADDER if size in sizes)})
