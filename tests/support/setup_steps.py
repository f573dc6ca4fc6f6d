"""The shell blocks of the administrator's guide, which say where they run: `sh on=head as=ann`."""

import re
from pathlib import Path
from typing import NamedTuple

GUIDE = Path(__file__).resolve().parents[2] / "docs/admin/index.md"


class Step(NamedTuple):
    machines: str  # all, head or node
    user: str
    script: str


def setup_steps():
    """All but the installation, which would download packages."""
    blocks = re.findall(r"^```sh(.*)\n((?s:.*?))^```", GUIDE.read_text(), re.MULTILINE)
    marks = [(dict(word.split("=") for word in info.split()), text) for info, text in blocks if info != " install"]
    return [Step(mark["on"], mark.get("as", "root"), text) for mark, text in marks]
