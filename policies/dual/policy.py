"""The dual agents as a `Policy`."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from duetto.platform.core.jobs import Job, Outcome, Run
from duetto.platform.core.policy import Policy, View
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import validate
from duetto.policies.dual.agents import NetworkScorer
from duetto.policies.dual.coefficients import coefficient_values
from duetto.policies.dual.inputs import JOB_INPUTS, OPTION_INPUTS, AgentInputs
from duetto.policies.dual.network import NetworkSize, random_weights, upgraded
from duetto.policies.files import read_policy_file
from duetto.policies.heuristics.correction import DEFAULT_RUNTIME
from duetto.policies.objective import Objective
from duetto.policies.rounds.candidates import RoundJob
from duetto.policies.rounds.policy import RoundPolicy
from duetto.policies.training.task import Weights

KIND = "dual"
SHIPPED_WEIGHTS = Path(__file__).with_name("dual.safetensors")
WINDOW = 96
"""The most waiting jobs that the agents see in one round: enough bookings to reach the sites that are least wanted."""

_CHOICES = ("leave it where it runs", "start it here", "book it for later", "let it wait")  # by `Action`
_INPUTS_NAMED = 2


class AgentsPolicy(RoundPolicy):
    """The ordering agent's scores are the order, and the placement agent's are the placement."""

    least_run = 2.0  # Otherwise poor weights could stop a job during every restart, and it would never end.

    def __init__(
        self,
        weights: Weights,
        objective: Objective,
        default_runtime: float = DEFAULT_RUNTIME,
        gaussian_process: bool = True,
    ) -> None:
        self.objective = objective
        self._inputs, self._groups = AgentInputs(objective, coefficient_values(weights["coefficients"])), 0
        self.agents = NetworkScorer(self._inputs, weights)
        super().__init__(self.agents, WINDOW, True, default_runtime, gaussian_process)

    def note_arrival(self, candidate: RoundJob) -> None:
        self._inputs.note_arrival(self.round, candidate)

    def note_layout(self) -> None:
        self._inputs.add_groups(self._groups, len(self.expectations.groups))
        self._groups = len(self.expectations.groups)

    def ended(self, run: Run, outcome: Outcome, view: View) -> None:
        if outcome is not Outcome.STOPPED and run.job.resumable:
            self._follow_layout(view)
            candidate, seconds = self.expectations.running.get(run.job.id), None
            if candidate and outcome is Outcome.SUCCEEDED:
                seconds = candidate.work_done_at(view.now) / (candidate.expectation.best_speed or 1.0)
            self._inputs.siblings.note_end(run.job.id, seconds)
        super().ended(run, outcome, view)

    def withdrawn(self, job: Job, view: View) -> None:
        self._inputs.siblings.note_end(job.id)
        super().withdrawn(job, view)

    def explain(self, job: Job, view: View) -> str:
        self._follow_layout(view)
        known = self.expectations
        candidate = known.running.get(job.id) or known.waiting.get(job.id) or known.add_waiting(job, view)
        sentences = [] if job.id in known.running else [self._explain_order(candidate, view)]
        if candidate.placement_inputs:
            choice, chosen, runner_up = candidate.placement_inputs
            if reasons := _strongest(OPTION_INPUTS, self.agents.placement_effects(chosen, runner_up)):
                sentences.append(f"The placement agent chose to {_CHOICES[choice]}, mostly because of {reasons}")
        return ". ".join(filter(None, sentences))

    def _explain_order(self, candidate: RoundJob, view: View) -> str:
        waiting = self.expectations.waiting.values()
        rivals = (each for each in waiting if each is not candidate and each.job.priority == candidate.job.priority)
        self.round.begin(view.now, view.free, [candidate, *islice(rivals, WINDOW - 1)], [], [], self.waiting_by_kind())
        if len(self.round.jobs) < 2 or self.round.jobs[0] is not candidate:
            return ""
        scores, effects = self.agents.ordering_effects(self.round, 0)
        place = 1 + sum(score > scores[0] for score in scores)
        sentence = f"The ordering agent puts it at number {place} of {len(scores)} waiting jobs"
        for verb, sign in (("raised", 1), ("lowered", -1)):
            if reasons := _strongest(JOB_INPUTS, [sign * effect for effect in effects], max(map(abs, effects))):
                sentence += f"; it is {verb} by {reasons}"
        return sentence


def _strongest(names: Sequence[str], effects: Sequence[float], largest: float | None = None) -> str:
    least = max((max(effects) if largest is None else largest) / 10, 1e-3)
    ranked = sorted(zip(effects, names, strict=True), reverse=True)[:_INPUTS_NAMED]
    return " and ".join(name for effect, name in ranked if effect > least)


class DualPolicy(AgentsPolicy):
    """The trained agents of a policy file; by default, those that ship with Duetto.

    `objective` changes weights from those that they were trained for. An agent that is switched off has random weights,
    as it had before training, which `untrained_seed` draws. A file from release 0.1.0 holds prices for the `priced`
    rule, and gives that policy instead.
    """

    def __new__(cls, file: str | Path | None = None, *arguments: Any, **options: Any) -> Policy:  # type: ignore[misc]
        if file and "architecture" in read_policy_file(file, KIND).description.network:
            from duetto.policies.priced.trained import TrainedPricesPolicy

            return TrainedPricesPolicy(file, *arguments, **options)
        return super().__new__(cls)

    def __init__(
        self,
        file: str | Path | None = None,
        objective: Mapping[str, float | None] | None = None,
        default_runtime: float = DEFAULT_RUNTIME,
        ordering_agent: bool = True,
        placement_agent: bool = True,
        gaussian_process: bool = True,
        untrained_seed: int = 0,
    ) -> None:
        path = file or SHIPPED_WEIGHTS
        policy = read_policy_file(path, KIND)
        settings = policy.description.network
        size = validate(settings.get("size"), NetworkSize, path)
        weights = upgraded(policy.weights)
        if {name: array.shape for name, array in weights.items()} != size.shapes():
            raise InputError(f"{path}: the weights do not have the shapes of the dual agents' network")
        untrained = ({} if ordering_agent else size.ordering_shapes()) | (
            {} if placement_agent else size.placement_shapes()
        )
        if not (ordering_agent or placement_agent):
            untrained = size.shapes()
        seed: int = validate(untrained_seed, Annotated[int, Meta(ge=0)], "policy.untrained_seed")  # type: ignore[arg-type]
        changes = {name: weight for name, weight in (objective or {}).items() if weight is not None}
        wanted = validate(settings.get("objective", {}) | changes, Objective, "policy.objective")
        super().__init__(weights | random_weights(untrained, seed), wanted, default_runtime, gaussian_process)
