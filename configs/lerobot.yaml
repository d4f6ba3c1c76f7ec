# The settings of LeRobot's SAC as of January 2025.
model:
  actor:
    hidden: [256, 256]
    activation: silu
    norm: layer
    unit_norm: false
    log_std_bounds: [-5, 2]
    lr: 3.0e-4
    delay: 1
    q_reduction: min
    noise_hold: 1
    warm_up_hold: 1
  critic:
    hidden: [256, 256]
    activation: silu
    norm: layer
    unit_norm: false
    lr: 3.0e-4
    tau: 0.005
    bins: null
    scale_rewards: false
    target_subset: null
  temperature:
    initial: 1.0
    entropy_per_dim: -0.5
    lr: 3.0e-4
  encoder:
    latent: 256
    encode_states: true
  schedule:
    updates: null
  discount: 0.99
  n_step: 1
  grow: false
data:
  sampling:
    recency: 0
  batch_size: 256
