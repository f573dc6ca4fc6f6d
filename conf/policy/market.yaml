# Jobs bid for devices, and prices rise until demand fits. It stops and moves resumable jobs.
_target_: duetto.policies.rounds.rules.Market
depth: 2048 # a longer backlog is looked at only in part
default_runtime: 3600 # seconds, for a job with no limit, estimate or history
