"""A comparison in the terminal, for `compare` and `shadow`."""

from pathlib import Path

from duetto.cli import replay_common
from duetto.cli.output import print_table, printable, warn
from duetto.platform.formats.outputs import output_file
from duetto.platform.units import format_duration
from duetto.replay import Comparison
from duetto.replay.descriptions import counted, describe_skipped, describe_topology, replay_notes
from duetto.replay.ratios import format_ratio
from duetto.replay.scenario import Scenario


def print_warnings(comparison: Comparison) -> None:
    """What was assumed, what was skipped and what failed, on standard error."""
    replay_common.print_notes(replay_notes(*comparison.scenarios))
    for line in dict.fromkeys(line for trial in comparison.trials for line in describe_skipped(trial.skipped)):
        warn(line)
    for policy, failure in {trial.policy: trial.failure for trial in comparison.trials if trial.failure}.items():
        replay_common.print_failure(policy, failure)


def print_comparison(comparison: Comparison) -> None:
    for scenario in comparison.scenarios:
        _print_scenario(comparison, scenario)
    if len(comparison.scenarios) > 1 and len(comparison.common_jobs):
        _print_what_if(comparison)
    for sentence in (comparison.summary.headline, *comparison.summary.details):
        print(printable(sentence))


def write_report(comparison: Comparison, path: Path) -> None:
    page = comparison.report()
    with output_file(path) as file:
        file.write(page)
    replay_common.print_notes([f"The report is in {path}"])


def _print_scenario(comparison: Comparison, scenario: Scenario) -> None:
    trials = comparison.on(scenario)
    baseline = trials[comparison.baseline]
    mark = " (simulated)" if comparison.live_policy else ""
    rows = {trial.label + mark: trial.figures[0] for trial in trials.values()}
    changes = {each.label + mark: format_ratio(each.over(baseline)) for each in trials.values() if each is not baseline}
    if scenario is comparison.scenarios[0] and (recorded := comparison.recorded()):
        row = {comparison.recorded_label: recorded.figures()}
        rows = row | rows if comparison.live_policy else rows | row
    jobs, skipped = baseline.figures[0]["jobs"], baseline.figures[0]["skipped"]
    title = f"{comparison.title(scenario)}: " if len(comparison.scenarios) > 1 else ""
    place = describe_topology(scenario.topology)
    print(printable(f"{title}Simulated {counted(jobs, 'job')} of {scenario.source} ({skipped:,} skipped) on {place}."))
    print()
    replay_common.print_figures(rows, {f"JCT vs {printable(baseline.policy)}": changes})
    print()


def _print_what_if(comparison: Comparison) -> None:
    first = comparison.scenarios[0]
    print(f"What if: mean JCT of the {counted(len(comparison.common_jobs), 'job')} that ran in every case.\n")
    titles = [printable(comparison.title(scenario)) for scenario in comparison.scenarios]
    rows = []
    for policy, trial in comparison.on(first).items():
        others = [comparison.on(scenario)[policy] for scenario in comparison.scenarios[1:]]
        cells = [
            f"{format_duration(comparison.common_jct(each)[0])}, {format_ratio(comparison.across(each))}"
            for each in others
        ]
        rows.append([trial.label, format_duration(comparison.common_jct(trial)[0]), *cells])
    print_table(["policy", *titles], rows, right=titles)
    print()
