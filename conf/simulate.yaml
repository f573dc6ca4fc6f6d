# `duetto simulate` and `duetto compare`.
defaults:
  - _self_
  - topology: null # drafted from the log; `cloud` for a generated workload
  - workload: null # `mixed`, unless a log is given
  - policy: dual
  - sweep: null

seed: 0 # of a generated workload, and of perturbed replays
resumable: null # a cost per restart, such as 2m, at which every job is taken to be resumable
rules: {} # all off, so that a baseline is exactly its rule; `rules=live` gives a service's
trace: {} # how to read the log; see docs/research/logs.md
