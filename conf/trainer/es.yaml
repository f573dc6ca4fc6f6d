# An evolution strategy, to polish a trained policy: give it one with start_from=FILE.
defaults:
  - shared/base@_here_
  - _self_

algorithm: es
learning_rate: 0.003
rollouts: 8 # problems per update, each played twice
minibatch: 1 # it has no effect here
deviation: 0.2 # of the noise, as a share of each weight's own scale
