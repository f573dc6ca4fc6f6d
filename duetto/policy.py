"""All that a scheduling policy needs. docs/research/policies.md shows how to write one."""

from duetto.platform.core.jobs import Job, Outcome, Request, Run, Share
from duetto.platform.core.policy import (
    Backlog,
    Policy,
    Proposal,
    Reservation,
    Shape,
    Site,
    StopProposal,
    Vacancy,
    View,
)
from duetto.platform.core.progress import Progress
from duetto.platform.core.reasons import Reason

__all__ = [
    "Backlog",
    "Job",
    "Outcome",
    "Policy",
    "Progress",
    "Proposal",
    "Reason",
    "Request",
    "Reservation",
    "Run",
    "Shape",
    "Share",
    "Site",
    "StopProposal",
    "Vacancy",
    "View",
]
