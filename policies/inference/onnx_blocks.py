"""The blocks of an ONNX model, and the session that runs several consecutive ones."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from duetto.platform.chains.signatures import Arrays, Signature
from duetto.platform.errors import DuettoError
from duetto.policies.inference.backends import Provider

if TYPE_CHECKING:
    from duetto.policies.inference.onnx_graphs import OnnxGraph


class FileVersions(NamedTuple):
    """These tell whether a model's files have changed. Copies on another machine have other times of change."""

    host: str
    sizes: tuple[int, ...]
    times: tuple[int, ...]

    @classmethod
    def of(cls, graph: "OnnxGraph") -> "FileVersions":
        files = [path.stat() for path in (graph.path, *graph.data_files)]
        return cls(
            socket.gethostname(), tuple(each.st_size for each in files), tuple(each.st_mtime_ns for each in files)
        )

    def matches(self, other: "FileVersions") -> bool:
        return self == other if self.host == other.host else self.sizes == other.sizes


@dataclass(frozen=True)
class OnnxBlock:
    """The block turns the values that enter it into those that leave it. It names its file, and holds no weights."""

    path: Path
    versions: FileVersions
    entering: tuple[tuple[str, bytes], ...]  # Each value has its name and its type, as a serialised ValueInfoProto.
    leaving: tuple[str, ...]
    weight_bytes: int
    signature: Signature | None = None  # The first block checks each request against it.

    def __call__(self, values: Arrays) -> Arrays:
        """Run once on the CPU. This opens a session each time, so stages use `load`."""
        return self.load(Provider())(values)

    def joined(self, following: "OnnxBlock") -> "OnnxBlock | None":
        """Return one block that does the work of both, or None if the other does not come next in the same model."""
        if following.path != self.path or following.signature or self.leaving != tuple(dict(following.entering)):
            return None
        return replace(self, leaving=following.leaving, weight_bytes=self.weight_bytes + following.weight_bytes)

    def load(self, provider: Provider, threads: int = 1) -> Callable[[Arrays], Arrays]:
        """Open the block's session. Values that only pass through, such as a mask for later blocks, stay outside it."""
        from onnx import ValueInfoProto

        from duetto.policies.inference.onnx_graphs import OnnxGraph

        graph = OnnxGraph(self.path)
        if not self.versions.matches(FileVersions.of(graph)):
            raise DuettoError(f"{self.path} has changed since the model was opened")
        entering = {name: ValueInfoProto.FromString(described) for name, described in self.entering}
        computed = [name for name in self.leaving if name not in entering]
        session = provider.open_session(graph.part(list(entering.values()), computed), graph.data_folder, threads)
        fed = [value.name for value in session.get_inputs()]

        def run(values: Arrays) -> Arrays:
            if self.signature:
                self.signature.check(values)
            results = session.run(computed, {name: values[name] for name in fed})
            known = {**values, **dict(zip(computed, results, strict=True))}
            return {name: known[name] for name in self.leaving}

        return run
