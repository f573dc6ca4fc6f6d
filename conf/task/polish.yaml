# @package _global_
# The second step in making the shipped policy: an evolution strategy. Give it the result of task=general as start_from.
defaults:
  - general
  - override /trainer: es
  - _self_

task:
  families: {resumable: 0.22, overloaded: 0.42, batch: 0.08, light: 0.03}
trainer:
  steps: 1100000
  validate_every: 275000
  learning_rate: 0.015
  schedule: {final: 0.25}
  rollouts: 8
  deviation: 0.5
  max_gradient_norm: 100
