"""`sacctmgr` and `sshare`. Duetto has no accounts, so both list none. Tools call them to check an --account."""

import sys

from duetto.slurm.messages import CommandError


def run(words: list[str]) -> None:
    if sys.argv[0] == "sacctmgr" and not {"list", "show"} & {word.lower() for word in words}:
        raise CommandError("Duetto has no accounts to change; its quotas and fair share are set with `duetto rules`")
