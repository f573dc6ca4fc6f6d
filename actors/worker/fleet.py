"""TEMPORARY: goes once its importers use the new name."""

from duetto.actors.worker.manager import WorkerManager as Fleet

__all__ = ["Fleet"]
