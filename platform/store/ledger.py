"""TEMPORARY: goes once its importers use the new name."""

from duetto.platform.store.writer import storable

__all__ = ["storable"]
