# @package _global_
# The second step in making the shipped policy: an evolution strategy. Give it the result of task=general as start_from.
defaults:
  - general
  - override /trainer: es
  - _self_

task:
  families: {resumable: 0.34, research: 0.24, overloaded: 0.1, team: 0.17, batch: 0.07, gangs: 0.05, light: 0.03}
  family_jobs: 300
trainer:
  steps: 2600000
  validate_every: 325000
  learning_rate: 0.035
  schedule: {final: 0.25}
  rollouts: 8
  deviation: 0.22
  max_gradient_norm: 100
