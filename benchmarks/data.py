"""Where the public data and the referee are."""

import os
from pathlib import Path

SHARED = Path(os.environ.get("DUETTO_SHARED", "../shared"))
DATA = SHARED / "data"
PROFILES, TRACES = DATA / "profiles", DATA / "traces"
