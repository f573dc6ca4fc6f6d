# The learnt ordering and placement agents.
_target_: duetto.policies.dual.policy.DualPolicy
file: null # a policy file; null for the shipped one
default_runtime: 3600 # seconds assumed for a job with no estimate, limit or history
objective: # null keeps the weight that the agents were trained for
  slowdown: null
  fee: null
  long_waits: null
  patience: null
ordering_agent: true # false gives the agent random weights, as it had before training
placement_agent: true
untrained_seed: 0 # draws those weights; some draws are far better than others, so compare several
gaussian_process: true
