# XQC (arXiv:2509.25174): batch normalisation, unit-norm weights and a categorical critic.
# Departures, so that it is affordable on a CPU: critics of 3x256, not 4x512; an actor of
# 2x256, not 4x256; batches of 128; rates of 1e-3, not 3e-4, that fall to a tenth over 200,000 updates.
model:
  actor:
    hidden: [256, 256]
    lr: 1.0e-3
    delay: 3
    q_reduction: min
    noise_hold: 1
    warm_up_hold: 1
  critic:
    hidden: [256, 256, 256]
    lr: 1.0e-3
    tau: 0.01
    target_subset: null
  temperature:
    lr: 1.0e-3
  schedule:
    updates: 200000
  updates_per_step: 2
  discount: 0.99
  n_step: 1
  grow: false
data:
  sampling:
    recency: 0
