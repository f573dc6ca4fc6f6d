# @package _global_
# The dual agents, on the given topology and workload.
task:
  _target_: duetto.policies.dual.training.AgentsTask
  topology: ${topology}
  workload: ${workload}
  rules: null # the core's rules in every episode; null for the service's defaults, {} for none
  objective:
    slowdown: 0.03 # one unit of bounded slowdown costs this many mean run times
    fee: 0.1 # a fee 1% higher costs as much as a JCT this many percent longer
    long_waits: 0.01 # and so does a longest wait that is 1% longer
    patience: 18 # mean run times; the agents see a job's wait as a share of this
  network: {width: 8, summaries: 2, attention: true}
  plays: 2 # of each scenario, whose mean is the baseline
  exploration: 1 # factor on the temperature at which decisions are sampled, which falls tenfold over the run
  stop_penalty: 0.01 # for a decision that stops a job, as a share of the spread of advantages
  decay: {resumable: 0.6, other: 0.8} # of later rounds in a decision's advantage, by whether all jobs can be stopped
  jointly: true # false trains each agent beside a simple rule, in place of the other agent
  validation_cases: 8
  families: {gpu: 0, team: 0, batch: 0, overloaded: 0, research: 0, resumable: 0, gangs: 0, light: 0} # shares of random clusters, which replace the topology and workload
  family_jobs: 240
trainer:
  learning_rate: 0.01
  minibatch: 64
  schedule: {final: 0.1}
  rollouts: 4
  averaging: 0.3
  normalize_advantages: none
  entropy_weight: 0
  value_weight: 0.05
