"""TEMPORARY: goes once its importers use the new name."""

from duetto.actors.scheduler.loop import SchedulerLoop as Pump

__all__ = ["Pump"]
