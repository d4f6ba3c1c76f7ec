# Offline learning by pessimism alone, after SAC-N (arXiv:2110.01548): the minimum of many critics is low for
# actions that the data lacks. It needs a million updates or more, and so a GPU.
# Departures: one size for all tasks, where the paper takes 10 to 500 critics, and layer normalisation.
model:
  actor:
    hidden: [256, 256, 256]
    norm: none
    unit_norm: false
    lr: 3.0e-4
    delay: 1
    q_reduction: min
    noise_hold: 1
    warm_up_hold: 1
  critic:
    hidden: [256, 256, 256]
    num_critics: 50
    norm: layer
    unit_norm: false
    lr: 3.0e-4
    tau: 0.005
    bins: null
    scale_rewards: false
    target_subset: null
  temperature:
    initial: 1.0
    entropy_per_dim: -1.0
    lr: 3.0e-4
  offline:
    cloning: 0.0
  schedule:
    updates: null
  discount: 0.99
  n_step: 1
  grow: false
data:
  batch_size: 256
