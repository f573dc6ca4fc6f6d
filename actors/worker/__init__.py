"""The worker actor on each Ray node, and the worker manager that keeps them alive for the scheduler."""
