# "FlashSAC: Fast and Stable Off-Policy Reinforcement Learning for High-Dimensional Robot Control" (RSS 2026):
# XQC's ideas with residual blocks, and exploration noise that is held for up to 16 steps.
# Departures: half the widths (critic 128, not 256; actor 64, not 128), batches of 256, not 512, and
# constant rates of 1e-3. The first layer has a normalisation and an activation, like any hidden layer.
model:
  actor:
    hidden: [64]
    blocks: 2
    lr: 1.0e-3
    delay: 2
    noise_hold: 16
    q_reduction: min
    warm_up_hold: 1
  critic:
    hidden: [128]
    blocks: 2
    bins: 101
    lr: 1.0e-3
    tau: 0.01
    target_subset: null
  temperature:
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
