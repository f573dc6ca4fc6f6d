"""TEMPORARY: goes once its importers use the new name."""

from duetto.platform.api.specs import STATES

__all__ = ["STATES"]
