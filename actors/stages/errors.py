"""The errors of items and of leases."""

from duetto.platform.errors import DuettoError


class ItemError(DuettoError):
    """One item failed. `kernel` names the step, if it is known, and `trace` is the traceback from the stage."""

    def __init__(self, message: str, kernel: str | None = None, trace: str = "") -> None:
        super().__init__(message)
        self.kernel, self.trace = kernel, trace


class LeaseError(DuettoError):
    """The queue did not grant a device in time, or the stage on it did not start."""
