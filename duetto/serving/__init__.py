"""Inference endpoints as jobs of the queue, and the mixes that they serve."""
