# CrossQ (arXiv:1902.05605): no target network, and batch statistics over (s, a) and (s', a') together.
# Departures: critics of 512x512, not 2048x2048; batch normalisation before each activation, not batch
# renormalisation after it; normalised observations. At tau 1 the target is a copy of the critic.
model:
  actor:
    hidden: [256, 256]
    unit_norm: false
    lr: 1.0e-3
    betas: [0.5, 0.999]
    delay: 3
    q_reduction: min
    noise_hold: 1
    warm_up_hold: 1
  critic:
    hidden: [512, 512]
    unit_norm: false
    lr: 1.0e-3
    betas: [0.5, 0.999]
    tau: 1.0
    bins: null
    scale_rewards: false
    target_subset: null
  temperature:
    initial: 1.0
    entropy_per_dim: -1.0
    lr: 1.0e-3
  schedule:
    updates: null
  discount: 0.99
  n_step: 1
  grow: false
data:
  sampling:
    recency: 0
  batch_size: 256
