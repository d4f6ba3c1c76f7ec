# Learn from the picture that any environment renders, after DrQ-v2 (arXiv:2107.09645).
# Departures, to suit a CPU: 48 pixels a side for 84, 16 channels for 32, batches of 64, and SAC's exploration.
trainer:
  callbacks:
    - class_path: lightning_sac.callbacks.Videos
      init_args:
        every: 5
model:
  actor:
    q_reduction: min
    noise_hold: 1
    warm_up_hold: 1
  critic:
    target_subset: null
    lr: 1.0e-3
  camera:
    shift: 2
  encoder:
    channels: 16
  schedule:
    updates: null
  discount: 0.96
  n_step: 3
  grow: false
data:
  image_size: 48
  frame_stack: 3
  batch_size: 64
  buffer:
    capacity: 100000
  sampling:
    recency: 0
  gym:
    pixels: true
    action_repeat: 2
