# @package _global_
# The dual agents, on random clusters of every family. This is how the shipped policy was made.
defaults:
  - dual
  - _self_

task:
  families: {gpu: 0.74, team: 0.15, batch: 0.11}
  validation_cases: 60
trainer:
  steps: 1400000
  validate_every: 700000
