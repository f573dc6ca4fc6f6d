"""The Python client of a live queue."""

from duetto.client.client import Client
from duetto.client.results import JobStatus

__all__ = ["Client", "JobStatus"]
