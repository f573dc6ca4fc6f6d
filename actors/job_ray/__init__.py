"""A Ray cluster that belongs to one job. Its processes are the job's own, and end with it."""
