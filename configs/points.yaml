# Steer to the tight cluster among loose ones, with the points encoded as a kNN graph.
trainer:
  max_steps: 8000
  callbacks:
    - class_path: lightning_sac.GraphEncoder
      init_args:
        key: points
        k: 3
model:
  actor:
    lr: 3.0e-3
    q_reduction: min
    noise_hold: 1
    warm_up_hold: 1
  critic:
    target_subset: null
    hidden: [64, 64]
    lr: 3.0e-3
    tau: 0.03
  schedule:
    updates: 8000
    shape: cosine
  discount: 0.6
  updates_per_step: 0.25
  n_step: 1
  grow: false
data:
  env: LightningSAC/DenseCluster-v0
  num_envs: 16
  random_steps: 1000
  batch_size: 64
  eval_episodes: 200
  sampling:
    recency: 0
  gym:
    max_points: 24
    eval_copies: 50
