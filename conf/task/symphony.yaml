# @package _global_
# Symphony, for workflows. It draws its own machines and streams, so `topology` and `workload` play no part.
defaults:
  - override /trainer: a3c

task:
  _target_: duetto.policies.workflows.task.SymphonyTask
  belief: network # or counters, for the same agent with no Bayesian network
  data: null # a folder of public data, whose training applications join the generated ones
  workflows: [] # your own files, to train on as well
  cases: 12 # kept apart, to choose the best checkpoint
  width: 8 # of the network's narrow layers
  plays: 8 # of each scenario, whose mean is the baseline

trainer:
  steps: 50000
  validate_every: 12500
  validate_first: true
  learning_rate: 0.01
  rollouts: 2
  normalize_advantages: none # each scenario's are scaled on their own
  value_weight: 0.1
  entropy_weight: 0
  averaging: 0.3
  imitation: {share: 0, rollouts: 2, epochs: 3, minibatch: 16, learning_rate: 0.004} # of `critical-path`; off
