# What PPO and A3C share.
steps: 1000000 # the most decisions to train on, imitation included
time: null # the longest to train for, such as 30m
actors: null # rollout actors: null for one per CPU, 0 for none (rollouts in the learner's process, without Ray)
device: auto # of the learner: cpu, cuda or cuda:1; auto takes a GPU if there is one
threads: 1 # of the learner, on a CPU
validate_every: 100000 # decisions; each phase also ends with a validation
validate_first: true # validate the first weights too: the curve's first point, and a candidate for best

schedule: # of the learning rate, within each phase
  shape: linear # constant, linear or cosine
  warm_up: 0 # share of the phase
  final: 0.1 # multiple of the learning rate at the end
averaging: 0 # about the share of the latest steps whose weights are averaged into the policy; 0 for the last alone
max_gradient_norm: 0.5
normalize_advantages: standardize # or scale, which keeps their signs, or none
value_weight: 0.5
entropy_weight: 0.01

imitation: # of the task's teacher, before reinforcement learning
  share: 0 # of `steps` and of `time`; 1 for imitation alone
  rollouts: 8 # per update
  epochs: 2
  minibatch: 256
  learning_rate: 0.001
  value_weight: 0.5
