"""Workflows: their files, their task graphs as jobs of the core, and a simulator with hidden contention."""
