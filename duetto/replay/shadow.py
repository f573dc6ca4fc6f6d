"""Shadow mode: what other policies would have done with a live service's own jobs, nodes and rules."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from duetto.client import Client
from duetto.client.history import export_history
from duetto.platform.core.rules import Rules
from duetto.platform.errors import DuettoError, InputError
from duetto.platform.formats.documents import validate
from duetto.policies.loading import build_policy
from duetto.replay.comparison import Comparison, compare
from duetto.replay.descriptions import counted
from duetto.replay.inputs import Inputs, PolicyChoice
from duetto.replay.scenario import Progress

HISTORY, TOPOLOGY = "history.csv", "topology.yaml"


def shadow(
    client: Client,
    folder: Path,
    policies: Sequence[str],
    inputs: Inputs,
    *,
    since: float = 0,
    replays: int = 1,
    resumable: Sequence[float] = (),
    progress: Progress | None = None,
) -> Comparison:
    """Exports the history into `folder`, and replays it. `inputs` has no trace; its overrides change the service's."""
    if inputs.chosen("topology"):
        raise InputError("shadow uses the service's own nodes; to try others, use duetto export and duetto compare")
    info = client.info()
    live = info["policy"]
    written, never_ran = export_history(client, folder / HISTORY, folder / TOPOLOGY, since)
    # A simulated worker has no round trip to save, so nothing is sent to it in advance.
    rules = structs.replace(validate(info["rules"], Rules, "the service's rules"), lanes=None)
    notes = [
        f"The live figures are measured. All others are simulated, from the {counted(written, 'job')} that ran and "
        "ended, with the service's nodes and rules as they are now. Each simulated policy starts with nothing learnt."
    ]
    if unfinished := sum(info["jobs"].get(state, 0) for state in ("pending", "running")):
        notes.append(f"Jobs that have not ended ({unfinished:,}) are left out, so the simulated cluster is less busy.")
    if never_ran:
        notes.append(f"Jobs that ended without running ({never_ran:,}) are left out.")
    if info["previous_policy"]:
        notes.append(f"The service ran {info['previous_policy']} before {live}; --since leaves out older jobs.")

    # Simulating the live policy too shows how far the simulation is from the service, and is the fair baseline.
    changed = any(word.lstrip("+~").startswith("policy.") for word in inputs.overrides)
    name = f"{live} as served" if changed else live
    baseline: tuple[str, PolicyChoice] | None = (name, partial(build_policy, info["policy_config"]))
    try:
        build_policy(info["policy_config"])
    except DuettoError as error:
        baseline = None
        notes.append(f"The live policy cannot be simulated on this machine: {error}")
    comparison = compare(
        replace(inputs, trace=folder / HISTORY, base_rules=rules),
        {"the service's nodes": folder / TOPOLOGY},
        policies,
        baseline=baseline,
        replays=replays,
        resumable=resumable,
        progress=progress,
    )
    if log := comparison.scenarios[0].log:
        log.notes[:0] = notes
    return replace(comparison, live_policy=live)
