# Textbook Soft Actor-Critic (Haarnoja et al., 2018, arXiv:1812.05905).
model:
  actor:
    hidden: [256, 256]
    norm: none
    unit_norm: false
    init: activation
    log_std_bounds: [-20, 2]
    soft_bounds: false
    lr: 3.0e-4
    delay: 1
    q_reduction: min
    noise_hold: 1
    warm_up_hold: 1
  critic:
    hidden: [256, 256]
    norm: none
    unit_norm: false
    init: activation
    lr: 3.0e-4
    tau: 0.005
    bins: null
    scale_rewards: false
    target_subset: null
  temperature:
    initial: 1.0
    entropy_per_dim: -1.0
    lr: 3.0e-4
  normalization:
    default: none
  schedule:
    updates: null
  discount: 0.99
  n_step: 1
  grow: false
data:
  sampling:
    recency: 0
  batch_size: 256
