"""What an endpoint serves."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Protocol

from duetto.platform.chains.signatures import Arrays, Signature


class EndpointBackend(Protocol):
    @property
    def signatures(self) -> Mapping[str, Signature]:
        """These are the models that are served now, by name."""

    def example(self, name: str) -> Arrays:
        """Return inputs that the model accepts."""

    def submit(self, name: str, arrays: Arrays) -> Future[Arrays]:
        """This must not block. The endpoint has checked the arrays, and limits how many requests are in progress."""

    def plan(self) -> dict[str, Any]:
        """Describe the plan in use, as JSON data."""
