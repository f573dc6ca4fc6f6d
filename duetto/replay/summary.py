"""What a comparison comes to, in a few sentences that claim no more than it shows."""

from statistics import fmean
from typing import NamedTuple

from duetto.platform.units import format_duration
from duetto.replay.descriptions import FIGURES, counted
from duetto.replay.groups import Group, JobGroups, losers
from duetto.replay.ratios import NEGLIGIBLE, format_ratio
from duetto.replay.scenario import Scenario
from duetto.replay.trials import COMPARED, Trial, Trials

DEFAULT_POLICY = "dual"
_NOTABLE = 0.05  # a rise in a figure other than mean JCT that is worth a mention


class Summary(NamedTuple):
    headline: str
    details: list[str]
    challenger: Trial | None  # the best policy other than the baseline, in the first scenario
    groups: dict[str, list[Group]]  # who gains and who loses under the challenger


def summarise(trials: Trials) -> Summary:
    first = trials.scenarios[0]
    baseline = trials.on(first)[trials.baseline]
    failures = _failures(trials)
    if baseline.failure:
        return Summary("Every policy failed, so there is nothing to compare.", failures, None, {})
    others = [trial for trial in trials.ranked(first) if trial is not baseline]
    groups = JobGroups(baseline).under(others[0]) if others else {}
    if others:
        headline, details = _policies(others, baseline, groups)
    else:
        headline, details = f"Mean JCT under {baseline.policy} is {_jct(baseline)}.", []
    for scenario in trials.scenarios[1:]:
        details += _what_if(trials, scenario)
    if recorded := trials.recorded():
        details.append(
            f"The recorded mean JCT is {format_duration(recorded.figures()['mean_jct'])}, where {baseline.policy} "
            f"gives {_jct(baseline)} in simulation. That gap includes all that the simulation leaves out, so judge "
            "policies against each other."
        )
    if trials.replays == 1 and len(trials.trials) > 1:
        details.append("One run is chaotic: --replays 5 shows which of these changes hold.")
    return Summary(headline, failures + details, others[0] if others else None, groups)


def _jct(trial: Trial) -> str:
    return format_duration(trial.figures[0]["mean_jct"])


def _failures(trials: Trials) -> list[str]:
    failures = {trial.policy: trial.failure for trial in reversed(trials.trials) if trial.failure}
    return [
        f"{policy} failed, and planner stood in for it, so it is not ranked: {failure.strip().splitlines()[-1][:200]}"
        for policy, failure in reversed(failures.items())
    ]


def _policies(others: list[Trial], baseline: Trial, groups: dict[str, list[Group]]) -> tuple[str, list[str]]:
    best, subject = others[0], "mean job completion time (JCT)"
    ratio = best.over(baseline)
    details = []
    if ratio is None or ratio.unperturbed > 1 - NEGLIGIBLE:
        headline = f"No policy beats {baseline.policy} on {subject}."
        details.append(f"The nearest is {best.policy}, at {format_ratio(ratio)}.")
    else:
        saving = ratio.change().removeprefix("-")
        if ratio.is_doubtful:
            headline = f"No policy clearly beats {baseline.policy} on {subject}."
            details.append(f"{best.policy} is {saving} lower, but the 95% interval over replays is {ratio.interval()}.")
        else:
            headline = f"M{subject[1:]} is {saving} lower under {best.policy} than under {baseline.policy}."
            details += [f"The 95% interval over replays is {ratio.interval()}."] if ratio.interval() else []
        if len(others) > 1 and (lead := best.over(others[1])) and lead.is_doubtful:
            details.append(f"These replays cannot tell {best.policy} from {others[1].policy}.")
        details += _costs(best, baseline, groups["user"])
    for trial in others[1:]:
        if trial.policy == DEFAULT_POLICY:
            place = sum(each.figures[0]["mean_jct"] < trial.figures[0]["mean_jct"] for each in (*others, baseline)) + 1
            details.append(
                f"{trial.policy}, the default policy, is number {place} of {len(others) + 1}: its mean JCT is "
                f"{_jct(trial)}, which is {format_ratio(trial.over(baseline))} against {baseline.policy}."
            )
    if all(fmean(each.timings[0].wait) <= NEGLIGIBLE * each.figures[0]["mean_jct"] for each in (*others, baseline)):
        details.append("Jobs hardly wait on this topology, so their order does not matter.")
    return headline, details


def _costs(best: Trial, baseline: Trial, users: list[Group]) -> list[str]:
    sentences = []
    rises = [
        f"{FIGURES[figure].title} {ratio.change()}" + " (not clearly)" * ratio.is_doubtful
        for figure in COMPARED[1:]
        if (ratio := best.over(baseline, figure)) and ratio.unperturbed > 1 + _NOTABLE
    ]
    if rises:
        sentences.append(f"What gets worse under {best.policy}: {', '.join(rises)}.")
    if stops := best.figures[0]["stops_per_job"]:
        sentences.append(f"It stops a job {stops:.2g} times on average.")
    if len(users) > 1 and (worse := losers(users)):
        sentences.append(
            f"Mean JCT rises for {len(worse):,} of {len(users):,} users, and most for {worse[0].label[:80]}: "
            f"from {format_duration(worse[0].before)} to {format_duration(worse[0].after)}."
        )
    return sentences


def _what_if(trials: Trials, scenario: Scenario) -> list[str]:
    first = trials.scenarios[0]
    changes = [f"on {scenario.name} instead of {first.name}"] * (scenario.name != first.name)
    if scenario.restart is not None:
        changes.append(f"if every job were resumable at {format_duration(scenario.restart)} a restart")
    start = " and ".join(changes)
    start = start[:1].upper() + start[1:]
    before = trials.ranked(first)[0]
    # Only some policies stop jobs, so resumable jobs are judged by the policy that does best with them.
    candidates = trials.ranked(scenario) if scenario.restart is not None else [trials.on(scenario)[before.policy]]
    if not len(trials.common_jobs):
        return [f"{start}, there are no jobs in common to compare."]
    if not candidates or (ratio := trials.across(after := candidates[0], before)) is None:
        return []
    if scenario.restart is not None and not any(trial.figures[0]["stops_per_job"] for trial in candidates):
        return [f"{start}, none of these policies would stop one. srpt, las and market are policies that stop jobs."]
    old, new = (format_duration(trials.common_jct(trial)[0]) for trial in (before, after))
    if after.policy == before.policy:
        sentence = f"{start}, mean JCT under {before.policy} goes from {old} to {new}"
    else:
        sentence = f"{start}, the best mean JCT goes from {old} under {before.policy} to {new} under {after.policy}"
    sentence += f": {format_ratio(ratio)}"
    if any(len(trial.timings[0].jobs) > len(trials.common_jobs) for trial in (before, after)):
        sentence += f", counting only the {counted(len(trials.common_jobs), 'job')} that fit every topology"
    if scenario.restart is not None:
        sentence += f", with {after.figures[0]['stops_per_job']:.2g} stops per job"
    return [f"{sentence}."]
