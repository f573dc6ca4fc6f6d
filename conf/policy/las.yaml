# Least work done first, after Tiresias. It needs no estimates, and stops and moves resumable jobs.
_target_: duetto.policies.rounds.rules.Las
depth: 2048 # a longer backlog is looked at only in part
default_runtime: 3600 # seconds, for a job with no limit, estimate or history
