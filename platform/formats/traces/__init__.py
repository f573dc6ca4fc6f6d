"""Reads job logs into `TraceJob`s, and writes them. A new format needs a module here and an entry in `reader.py`."""
