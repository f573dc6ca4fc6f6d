# @package _global_
# The dual agents, on random clusters of every family. With task=polish after it, this made the shipped policy.
defaults:
  - dual
  - _self_

task:
  families: {gpu: 0, resumable: 0.34, overloaded: 0.26, team: 0.12, batch: 0.12, gangs: 0.1, light: 0.06}
  validation_cases: 24
trainer:
  steps: 300000
  validate_every: 75000
