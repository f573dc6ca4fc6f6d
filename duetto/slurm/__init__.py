"""Slurm's commands, translated into calls of the public client. Nothing else in Duetto knows about Slurm's ways."""

CLUSTER = "duetto"
VERSION = "slurm 22.05.8"
"""The release whose behaviour these commands follow. Some tools choose their options by it."""
