# @package _global_
# A search over the prices of the `priced` rule, on the given topology and workload. It perturbs them once an episode,
# as an evolution strategy does, and writes policy files of format 1.
task:
  _target_: duetto.policies.priced.task.PricesTask
  topology: ${topology}
  workload: ${workload}
  objective:
    slowdown: 0.03 # one unit of bounded slowdown costs this many mean run times
    fee: 0.1 # a fee 1% higher costs as much as a JCT this many percent longer
    long_waits: 0.01 # and so does a longest wait that is 1% longer
    patience: 18 # mean run times that a job may wait, beyond the backlog's length, before it gains urgency
  network: {width: 24, summaries: 3, attention: true}
  exploration: 1.3 # standard deviation of the noise on the agents' outputs
  validation_cases: 8
  families: {gpu: 0, team: 0, batch: 0} # shares of random clusters, which replace the topology and workload
  family_jobs: 300
trainer:
  learning_rate: 0.001
  schedule: {final: 0.4}
  averaging: 0.25
  normalize_advantages: none
  entropy_weight: 0
