# @package _global_
# The dual agents, on random clusters of every family. This is how the shipped policy was made.
defaults:
  - dual
  - _self_

task:
  families: {resumable: 0.34, overloaded: 0.26, team: 0.12, batch: 0.12, gangs: 0.1, light: 0.06}
  validation_cases: 40
trainer:
  steps: 1500000
  validate_every: 250000
  validate_first: false
