# gym-hil's Panda arm picks up a cube, from its two cameras and its state. Install gym-hil to use it.
model:
  actor:
    q_reduction: min
    noise_hold: 1
    warm_up_hold: 1
  critic:
    target_subset: null
    lr: 1.0e-3
    entropy_backup: false
  camera:
    shift: 2
  encoder:
    channels: 16
  schedule:
    updates: null
  discount: 0.95
  n_step: 3
  updates_per_step: 4
  grow: false
data:
  env: gym_hil:gym_hil/PandaPickCube-v0
  image_size: 64
  batch_size: 64
  random_steps: 200
  updates_per_epoch: 10000
  eval_episodes: 1
  buffer:
    capacity: 100000
  sampling:
    recency: 0
  gym:
    kwargs:
      image_obs: true
      reward_type: dense
      render_mode: rgb_array
      reset_delay_seconds: 0
    eval_copies: 1
