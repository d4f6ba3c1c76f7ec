# DroQ (arXiv:2110.02034): 20 updates a step on 2 critics with dropout and LayerNorm.
# Departures: observations are normalised, the target entropy is -|A|/2 on every task, and the warm-up is
# 1,000 steps for each element of the action, and at most 5,000.
model:
  actor:
    hidden: [256, 256]
    norm: none
    unit_norm: false
    lr: 3.0e-4
    delay: 20
    q_reduction: mean
    noise_hold: 1
    warm_up_hold: 1
  critic:
    hidden: [256, 256]
    dropout: 0.01
    norm: layer
    unit_norm: false
    lr: 3.0e-4
    tau: 0.005
    bins: null
    scale_rewards: false
    target_subset: null
  temperature:
    initial: 1.0
    lr: 3.0e-4
  schedule:
    updates: null
  updates_per_step: 20
  discount: 0.99
  n_step: 1
  grow: false
data:
  sampling:
    recency: 0
  batch_size: 256
