"""Replays a job log, or a generated workload, under one policy or several. See docs/research/comparing.md."""

from duetto.replay.comparison import Comparison, compare
from duetto.replay.inputs import Inputs
from duetto.replay.single_policy import Replay, simulate

__all__ = ["Comparison", "Inputs", "Replay", "compare", "simulate"]
