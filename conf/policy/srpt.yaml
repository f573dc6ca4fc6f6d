# Least time left × devices first, each job on the model where it would end first. It stops and moves resumable jobs.
_target_: duetto.policies.rounds.rules.Srpt
depth: 2048 # a longer backlog is looked at only in part
default_runtime: 3600 # seconds, for a job with no limit, estimate or history
