"""The simulated clock that drives the core. Traces of jobs and streams of workflows both run on it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from duetto.platform.core.core import Core
from duetto.platform.core.events import NodeJoined, Tick
from duetto.platform.core.policy import Policy, Proposal, StopProposal, View
from duetto.platform.core.reasons import Reason
from duetto.platform.core.rules import NO_RULES, Rules
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.topology import Topology

_MOST_IDLE_TICKS = 100_000  # in a row, with nothing running and nothing to come


class Simulator(ABC):
    """Call `advance`, then either `decide` or go through `tiers`, until `advance` returns False.

    A subclass says what arrives, and when the attempts that the core starts will end.
    """

    def __init__(
        self,
        topology: Topology,
        policy: Policy,
        rules: Rules = NO_RULES,
        now: float = 0.0,
        fetch_reports: Callable[[int], object] | None = None,
    ) -> None:
        if rules.lanes:
            raise InputError("rules.lanes is for a live service only: a simulated worker has no round trip to save")
        self.now = now
        self.core = Core(policy, rules, fetch_reports)
        for node in topology.machines:
            self.core.apply(NodeJoined(now, node))
        self.core.check_rules(rules, NO_RULES)
        self._idle_ticks = 0

    def advance(self) -> bool:
        """Apply all that happens at the next instant. Returns False when every job has ended."""
        core = self.core
        self._carry_out()
        now = self._next_event()
        if now < math.inf:
            self._idle_ticks = 0
        elif self._is_over():
            return False
        else:
            self._idle_ticks += 1
            if core.wake_at is None or self._idle_ticks > _MOST_IDLE_TICKS:
                raise DuettoError(self._why_stuck())
        if core.wake_at is not None and core.wake_at <= now:
            now = core.wake_at
            core.apply(Tick(now))
        self.now = now
        self._apply_events(now)
        return True

    def decide(self) -> None:
        self.core.decide()

    def tiers(self) -> Iterator[View]:
        """The views that the policy would be given; `start` jobs in its place, and go on to the end."""
        return self.core.tiers()

    def start(self, proposal: Proposal | StopProposal) -> Reason | None:
        """Start a job of the present tier, or say why not."""
        return self.core.start(proposal)

    @property
    def turn_is_over(self) -> bool:
        return self.core.turn_is_over

    @abstractmethod
    def _carry_out(self) -> None:
        """Act on the core's commands, as workers would."""

    @abstractmethod
    def _next_event(self) -> float:
        """When something next ends or arrives; infinite if nothing will."""

    @abstractmethod
    def _apply_events(self, now: float) -> None:
        """Tell the core of all that is due: first the ends, and then the arrivals."""

    @abstractmethod
    def _is_over(self) -> bool:
        """Whether all that has arrived has ended."""

    @abstractmethod
    def _why_stuck(self) -> str:
        """The error for when jobs wait, although nothing runs and nothing is to come."""
