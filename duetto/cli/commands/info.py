"""`duetto info`"""

from typing import Any

from duetto.cli.output import JsonFlag, print_json, warn
from duetto.cli.queueing import print_fields, time_text
from duetto.client import Client

PANEL = "Service"


def command(as_json: JsonFlag = False) -> None:
    """Show where the service listens, its policy and its nodes. Fails until it can run jobs."""
    with Client() as client:
        report(client.info(), as_json)


def report(info: dict[str, Any], as_json: bool) -> None:
    for warning in info["warnings"]:
        warn(warning)
    if as_json:
        print_json(info)
        return
    nodes = info["nodes"]
    notes = [
        f"{count} {what}"
        for what, count in (
            ("emulated", sum(node["emulated"] for node in nodes)),
            (
                "with emulated devices",
                sum(not n["emulated"] and any(d["emulated"] for d in n["devices"]) for n in nodes),
            ),
            ("taking no jobs", sum(node["state"] != "up" for node in nodes)),
        )
        if count
    ]
    print_fields(
        [
            ("address", info["address"]),
            ("web", info["http_address"]),
            ("ray", info["ray_address"]),
            ("token file", info["token_file"]),
            ("you are", info["user"] + " (administrator)" * info["admin"]),
            ("jobs run as", {"service": "the service's account", "submitter": "their submitters"}.get(info["run_as"])),
            ("policy", info["policy"] + (f" ({info['fallbacks']:,} fall-backs)" if info["fallbacks"] else "")),
            ("nodes", f"{len(nodes)}" + (f" ({', '.join(notes)})" if notes else "")),
            ("jobs", ", ".join(f"{count:,} {state}" for state, count in info["jobs"].items() if count) or "none"),
            ("up since", time_text(info["started"])),
        ]
    )
