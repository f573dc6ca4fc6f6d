"""Jobs as people submit them: in sessions of alike runs, with heavy-tailed lengths and sizes."""

from typing import Annotated, Any, Literal, NamedTuple, Protocol

import numpy as np
from msgspec import Meta, field
from numpy.typing import NDArray

from duetto.platform.core.cluster import Cluster
from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.policy import Site
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import DeviceKind, Document, NonNegative, Positive, Topology
from duetto.platform.units import MILLI, Seconds

Fraction = Annotated[float, Meta(ge=0, le=1)]
Spread = Annotated[float, Meta(ge=0, le=4)]  # the standard deviation of a logarithm
Floats = NDArray[np.float64]

_ROUND_LIMITS = np.array([1, 5, 10, 15, 30, 60, 120, 240, 360, 720, 1440, 2880, 4320, 10080]) * 60.0


class Workload(Protocol):
    def generate(self, topology: Topology, seed: int) -> list[TraceJob]: ...


class Habits(Document, frozen=True):
    """How a cluster's users behave. A project has one user, one request and its own usual run time."""

    jobs: Annotated[int, Meta(ge=1, le=10_000_000)] = 2000  # How many jobs to generate.
    load: Positive = 0.9  # The work offered over the capacity, for the busiest kind of device.
    # The weights of GPU, CPU and FPGA jobs.
    kinds: dict[DeviceKind, NonNegative] = field(default_factory=lambda: {"gpu": 0.65, "cpu": 0.25, "fpga": 0.1})
    runtime: Seconds = Seconds(7200)  # The mean run time.
    projects: Annotated[int, Meta(ge=1, le=100_000)] = 60  # How many projects there are.
    users: Annotated[int, Meta(ge=1)] = 20  # How many users share them.
    spread_between: Spread = 1.1  # The standard deviation of the logarithm of run times, between projects.
    spread_within: Spread = 0.9  # The same within one project.
    session_tail: Annotated[float, Meta(ge=0.3)] = 1.2  # The Pareto shape of a session's length. Lower is longer.
    scripted: Fraction = 0.6  # The share of sessions whose jobs come seconds apart.
    clumping: Spread = 0.6  # How much sessions bunch together. With 0, they begin as a Poisson process.
    narrowness: NonNegative = 1.0  # A job's size is drawn with the weight `size ** -narrowness`.
    wide_runs: Annotated[float, Meta(ge=-2, le=2)] = -0.25  # A run time grows as `size ** wide_runs`.
    speed_spread: Spread = 0.35  # How much a program's speed on a model varies around the model's own.
    own_programs: Fraction = 0.7  # The share of jobs that run their project's program, rather than any.
    speeds_told: bool = True  # Whether submitters know their jobs' speeds.
    # What submitters say of run times: `exact`, `noisy`, `limits` or `nothing`.
    told: Literal["exact", "noisy", "limits", "nothing"] = "noisy"
    crashes: Fraction = 0.0  # The share of runs that end within a minute or so.
    gangs: Fraction = 0.0  # The share of GPU projects that span several nodes.
    parts: Fraction = 0.0  # The share of GPU projects that take part of a GPU.
    urgent: Fraction = 0.0  # The share of sessions with a raised priority.
    resumable: Fraction = 0.0  # The share of projects whose jobs can stop and resume.
    restart: Seconds = Seconds(120)  # The time that each resumption takes.
    reports: Seconds | None = None  # The time between a resumable job's reports of its progress.


class _Project(NamedTuple):
    request: Request
    user: str


class Sessions:
    """A `Workload` with the given `Habits`."""

    def __init__(self, **habits: Any) -> None:
        self.habits = validate(habits, Habits, "workload")
        if self.habits.runtime < 1:
            raise InputError("workload, at runtime: the mean run time must be at least 1 s")

    def __repr__(self) -> str:
        return repr(self.habits)

    def generate(self, topology: Topology, seed: int) -> list[TraceJob]:
        return _Draw(self.habits, topology, np.random.default_rng(seed)).trace()


class _Draw:
    """One trace, in the making."""

    def __init__(self, habits: Habits, topology: Topology, rng: np.random.Generator) -> None:
        self.habits, self.rng = habits, rng
        cluster = Cluster()
        for node in topology.machines:
            cluster.add(node)
        self.sites: dict[DeviceKind, list[Site]] = {}
        for site in cluster.sites:
            if habits.kinds.get(site.kind) and (site.kind != "cpu" or site.model == "cpu"):
                self.sites.setdefault(site.kind, []).append(site)
        if not self.sites:
            raise InputError(
                f"the workload has jobs for {', '.join(habits.kinds)}, and the topology has no such device"
            )
        self.projects = self._projects()
        self.speeds = [self._speeds(project.request.kind) for project in self.projects]

    def trace(self) -> list[TraceJob]:
        habits, rng = self.habits, self.rng
        session = self._sessions()
        popularity = rng.dirichlet(np.full(habits.projects, 1.5))
        project = rng.choice(habits.projects, session[-1] + 1, p=popularity)[session]
        program = self._programs(project)
        runtime, usual = self._runtimes(project, session)
        limit = self._limits(usual) if habits.told == "limits" else np.full(habits.jobs, np.inf)
        runtime = np.minimum(runtime, limit).round(3)
        estimate = runtime
        if habits.told == "noisy":
            bias = rng.normal(0, 0.8, habits.projects)[program]
            estimate = runtime * np.exp(bias + rng.normal(0, 0.5, habits.jobs))
        submit = self._arrivals(session, self._span(project, runtime))
        urgent = (rng.random(session[-1] + 1) < habits.urgent)[session]
        resumable = (rng.random(habits.projects) < habits.resumable)[project]

        trace = []
        for number, index in enumerate(np.argsort(submit, kind="stable").tolist(), 1):
            request, user = self.projects[project[index]]
            speeds = self.speeds[program[index]]
            job = Job(
                number,
                request,
                submit.item(index),
                user,
                f"{request.kind}-program-{program[index]}",
                priority=int(urgent[index]),
                limit=limit.item(index) if habits.told == "limits" else None,
                estimate=estimate.item(index) if habits.told in ("exact", "noisy") else None,
                speeds=speeds if habits.speeds_told else (),
            )
            trace.append(TraceJob(job, runtime.item(index), str(number), () if habits.speeds_told else speeds))
            if resumable[index]:
                job.resumable, job.restart = True, float(habits.restart)
                trace[-1].reports = float(habits.reports) if habits.reports else None
        return trace

    def _projects(self) -> list[_Project]:
        kinds = list(self.sites)
        shares = np.array([self.habits.kinds[kind] for kind in kinds])
        drawn = self.rng.choice(len(kinds), self.habits.projects, p=shares / shares.sum())
        users = self.rng.integers(self.habits.users, size=self.habits.projects)
        return [_Project(self._request(kinds[kind]), f"user-{user}") for kind, user in zip(drawn, users, strict=True)]

    def _request(self, kind: DeviceKind) -> Request:
        sites, rng = self.sites[kind], self.rng
        largest = max(site.size for site in sites)
        if kind == "cpu" and len(self.sites) > 1:
            largest //= 2  # accelerators' jobs need CPUs too
        sizes = 2 ** np.arange(max(largest // MILLI, 1).bit_length())
        weights = sizes**-self.habits.narrowness
        size = int(rng.choice(sizes, p=weights / weights.sum()))
        if kind == "cpu":
            uneven = rng.uniform(1, 2) if rng.random() < 0.3 else 1
            return Request(millicpus=min(int(size * uneven) * MILLI, largest))
        cpus = min(MILLI, *(round(site.node.cpus * MILLI) for site in sites))
        if kind == "fpga":
            return Request(millicpus=cpus, fpgas=size, bitstream=f"kernel-{rng.integers(4)}")
        if rng.random() < self.habits.parts:
            return Request(millicpus=cpus, milligpus=int(rng.choice([250, 500])))
        full_nodes = len({site.node.name for site in sites if site.size == largest})
        if rng.random() < self.habits.gangs and full_nodes > 1:
            return Request(int(rng.integers(2, min(full_nodes, 4) + 1)), cpus, milligpus=largest)
        return Request(millicpus=cpus, milligpus=size * MILLI)

    def _speeds(self, kind: DeviceKind) -> tuple[tuple[str, float], ...]:
        """A program that gains little from one fast model gains little from another, so the draws go together."""
        models = sorted({site.model: site.speed for site in self.sites[kind]}.items(), key=lambda pair: -pair[1])
        if len(models) == 1:
            return ()
        shared = self.rng.normal() * np.sqrt(np.linspace(0, 2, len(models)))
        factors = np.exp(self.habits.speed_spread * (shared + self.rng.normal(0, 0.4, len(models))))
        return tuple((model, round(speed * f, 4)) for (model, speed), f in zip(models, factors.tolist(), strict=True))

    def _sessions(self) -> NDArray[np.int64]:
        """Each job's session."""
        jobs = self.habits.jobs
        lengths = np.minimum(self.rng.pareto(self.habits.session_tail, jobs) + 1, min(jobs / 3, 300) + 1).astype(int)
        return np.searchsorted(np.cumsum(lengths), np.arange(jobs), side="right")

    def _programs(self, project: NDArray[np.int64]) -> NDArray[np.int64]:
        kind = np.array([each.request.kind for each in self.projects])
        program = project.copy()
        borrows = self.rng.random(len(project)) >= self.habits.own_programs
        for name in self.sites:
            jobs = borrows & (kind[project] == name)
            if jobs.any():
                program[jobs] = self.rng.choice(np.flatnonzero(kind == name)[:30], jobs.sum())
        return program

    def _runtimes(self, project: NDArray[np.int64], session: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """Each job's run time, and what its project's runs usually take."""
        habits, rng = self.habits, self.rng
        width = np.array([max(each.request.amount * each.request.nodes / MILLI, 1) for each in self.projects])
        usual = (rng.normal(0, habits.spread_between, habits.projects) + habits.wide_runs * np.log(width))[project]
        own = 0.4 * rng.normal(size=session[-1] + 1)[session] + 0.9 * rng.normal(size=habits.jobs)
        logarithm = usual + habits.spread_within * own
        logarithm -= np.maximum(logarithm, 0) * rng.uniform(0, 0.4)  # people cut their longest runs short
        runtime = np.exp(np.minimum(logarithm, 4.5))
        scale = habits.runtime / runtime.mean()
        runtime = np.maximum(runtime * scale, 1)
        if habits.crashes:
            # A broken program keeps crashing, so the chance belongs to the session.
            chance = rng.beta(0.6 * habits.crashes, 0.6 * (1 - habits.crashes) + 1e-9, session[-1] + 1)[session]
            crash = np.minimum(runtime, np.exp(rng.normal(2.9, 0.9, habits.jobs)) + 1)
            runtime = np.where(rng.random(habits.jobs) < chance, crash, runtime)
        return runtime, np.exp(usual) * scale

    def _limits(self, usual: Floats) -> Floats:
        """Round and generous, and the same for all of a project's runs."""
        values, project = np.unique(usual, return_inverse=True)
        wanted = values * np.exp(self.rng.uniform(0, 1.6, len(values)))
        limits: Floats = _ROUND_LIMITS[np.searchsorted(_ROUND_LIMITS[:-1], np.minimum(wanted, 20 * usual.mean()))]
        return limits[project]

    def _span(self, project: NDArray[np.int64], runtime: Floats) -> float:
        """The time over which jobs must arrive to give the load."""
        work = dict.fromkeys(self.sites, 0.0)
        for (request, _), seconds in zip(self.projects, np.bincount(project, runtime, len(self.projects)), strict=True):
            work[request.kind] += seconds * request.amount * request.nodes
        busy = max(work[kind] / sum(site.size * site.speed for site in sites) for kind, sites in self.sites.items())
        return busy / self.habits.load

    def _arrivals(self, session: NDArray[np.int64], span: float) -> Floats:
        habits, rng, sessions = self.habits, self.rng, session[-1] + 1
        begins = np.cumsum(rng.gamma(1 / (1 + 2 * habits.clumping), size=sessions) + 1e-9)
        pause = np.where(rng.random(sessions) < habits.scripted, min(5, habits.runtime / 1000), habits.runtime / 30)
        offset = np.cumsum(pause[session] * np.exp(rng.normal(size=habits.jobs)))
        first = np.searchsorted(session, session)
        submit: Floats = (begins * span / begins[-1])[session] + offset - offset[first]
        submit -= submit.min()
        return submit.round(3)
