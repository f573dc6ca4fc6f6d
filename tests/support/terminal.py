"""A command on a real pseudo-terminal, driven as a person would drive it."""

import os
import re
import select
import subprocess
import termios
import time


class Terminal:
    def __init__(self, command, size=(24, 80), **options):
        self.master, self.side = os.openpty()
        termios.tcsetwinsize(self.master, size)
        self.first_modes = self.modes()
        self.text, self._seen = "", 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.side)
        # Tests that run in the background inherit an ignored SIGINT, which a person's shell would not pass on.
        words = ["env", "--default-signal", "setsid", "--ctty", *map(str, command)]
        self.process = subprocess.Popen(words, **streams, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.side)

    def modes(self):
        return termios.tcgetattr(self.side)

    def type(self, text):
        os.write(self.master, text.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.master, (rows, columns))

    def expect(self, pattern, seconds=120):
        """The first match after the last one."""
        deadline = time.monotonic() + seconds
        while not (match := re.compile(pattern).search(self.text, self._seen)):
            has_ended = self.process.poll() is not None
            assert self._read() or not has_ended, f"ended without {pattern!r}: {self.text!r}"
            assert time.monotonic() < deadline, f"no {pattern!r} in {self.text!r}"
        self._seen = match.end()
        return match

    def wait(self, seconds=120):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            self._read()
            assert time.monotonic() < deadline, self.text
        while self._read():
            pass
        assert "Traceback" not in self.text, self.text
        return self.process.returncode

    def _read(self):
        data = os.read(self.master, 1 << 16) if select.select([self.master], [], [], 0.02)[0] else b""
        self.text += data.decode(errors="replace")
        return bool(data)
