"""The Python client of a live queue."""

from duetto.client.client import Client
from duetto.client.results import JobStatus
from duetto.platform.api.output_paths import literal_path

__all__ = ["Client", "JobStatus", "literal_path"]
