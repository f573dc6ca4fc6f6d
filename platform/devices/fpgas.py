"""The driver for FPGAs: finds AMD Alveo cards through XRT, tells a job which ones it has, and loads bitstreams."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from duetto.platform.devices.sysfs import drm_devices, numa_node
from duetto.platform.launch.protocol import Setup

log = logging.getLogger(__name__)

_ROW = re.compile(r"\[([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d)\][\s:|]+(\S+)(.*)", re.IGNORECASE)
_EXAMINE_SECONDS = 30


class Fpga(Struct, frozen=True):
    index: int  # in XRT's order
    address: str  # on the PCI bus
    model: str
    numa: int | None = None
    device_files: tuple[tuple[int, int], ...] = ()  # by major and minor number


def xrt_tool() -> str | None:
    """XRT's command, which was called `xbutil` until 2024."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/opt/xilinx/xrt/bin"])
    return shutil.which("xrt-smi", path=path) or shutil.which("xbutil", path=path)


def find_fpgas() -> list[Fpga]:
    if not (tool := xrt_tool()):
        return []
    try:
        report = subprocess.run([tool, "examine"], capture_output=True, timeout=_EXAMINE_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("FPGAs are left out: %s", error)
        return []
    return parse_examine(report.stdout.decode(errors="replace"))


def parse_examine(report: str) -> list[Fpga]:
    """The cards that are ready, from the table that `xbutil examine` prints. It also lists laptops' NPUs."""
    return [
        Fpga(index, address, shell.split("_")[1], numa_node(address), drm_devices(address))
        for index, (address, shell, rest) in enumerate(_ROW.findall(report))
        if shell.startswith("xilinx_") and not re.search(r"\bNo\b", rest)
    ]


class FpgaDriver:
    def __init__(self, usable: Sequence[Fpga], command: Sequence[str], marks: Path) -> None:
        """`marks` is the start of the names of the files that say which bitstream each card holds."""
        self._usable = usable
        self._command = command
        self._marks = marks

    def variables(self, numbers: Sequence[int]) -> dict[str, str]:
        cards = [self._card(number) for number in numbers]
        return {
            "XILINX_VISIBLE_DEVICES": ",".join(str(card.index) for card in cards),
            "DUETTO_FPGA_ADDRESSES": ",".join(card.address for card in cards if card.address),
        }

    def numa(self, numbers: Sequence[int]) -> list[int | None]:
        return [self._card(number).numa for number in numbers]

    def device_files(self, numbers: Sequence[int]) -> list[tuple[int, int]]:
        return [file for number in numbers for file in self._card(number).device_files]

    def setup(self, numbers: Sequence[int], bitstream: str | None, directory: bytes, user: str = "") -> list[Setup]:
        """The commands that give these cards the bitstream; none for a card into which this user has loaded it."""
        steps: list[Setup] = []
        for number in numbers:
            mark = self._marks.with_name(f"{self._marks.name}-{number}")
            content = os.fsencode(user) + _identity(bitstream, directory) if bitstream else None
            if content and mark.exists() and mark.read_bytes() == content:
                continue
            mark.unlink(missing_ok=True)  # a job that names no bitstream may load its own
            if bitstream and content and (command := self._load_command(self._card(number), bitstream)):
                steps.append(
                    {"command": command, "what": f"loading {bitstream}", "mark": str(mark), "content": content}
                )
        return steps

    def _card(self, number: int) -> Fpga:
        return self._usable[number] if number < len(self._usable) else Fpga(number, "", "")

    def _load_command(self, card: Fpga, bitstream: str) -> list[bytes]:
        tool = xrt_tool() if card.address else None
        words = self._command or ([tool, "program", "--device", "{device}", "--user", "{bitstream}"] if tool else [])
        device = card.address or str(card.index)
        return [os.fsencode(word.replace("{device}", device).replace("{bitstream}", bitstream)) for word in words]


def _identity(bitstream: str, directory: bytes) -> bytes:
    """A value that changes when the file is rebuilt, or when the same name means another file."""
    path = Path(os.fsdecode(directory), bitstream)
    try:
        status = path.stat()
    except PermissionError:  # The service cannot see the user's file, so it is loaded every time.
        return os.urandom(16)
    except (OSError, ValueError):  # a name that only the loading command understands
        return os.fsencode(bitstream)
    return os.fsencode(f"{path.resolve()} {status.st_size} {status.st_mtime_ns}")
