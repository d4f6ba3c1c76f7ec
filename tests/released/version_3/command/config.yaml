# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning_sac.callbacks.Checkpoints
    init_args:
      dirpath: null
      every_n_steps: 5000
      every_seconds: 60.0
  fast_dev_run: false
  max_epochs: -1
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: cli
  enable_autolog_hparams: true
  model_registry: null
model:
  actor:
    hidden:
    - 4
    blocks: 0
    expansion: 4
    activation: relu
    final_activation: null
    norm: batch
    dropout: 0.0
    unit_norm: true
    init: orthogonal
    output_init: 0.003
    lr: 0.002
    betas:
    - 0.9
    - 0.999
    gradient_clip: null
    squash: true
    log_std_bounds:
    - -5.0
    - 2.0
    soft_bounds: null
    std: null
    delay: 2
    noise_hold: null
    q_reduction: auto
    class_path: null
    init_args: {}
    head: null
    optimizer: null
  critic:
    hidden:
    - 4
    blocks: 0
    expansion: 4
    activation: relu
    final_activation: null
    norm: batch
    dropout: 0.0
    unit_norm: true
    init: orthogonal
    output_init: 0.003
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    gradient_clip: null
    num_critics: 2
    target_subset: auto
    entropy_backup: null
    tau: 0.02
    bins: 5
    support: 5.0
    scale_rewards: true
    class_path: null
    init_args: {}
    head: null
    optimizer: null
  temperature:
    initial: 0.01
    learn: true
    target_entropy: null
    entropy_per_dim: -0.5
    lr: 0.002
    choice_entropy: 0.3
  encoder:
    latent: 64
    channels: 32
    shared: null
    encode_states: false
    class_path: null
    init_args: {}
    parts: []
    target: null
    prediction: 1.0
  camera:
    shift: 0
    backbone: null
    frozen: true
    lr: 3.0e-05
    architecture: null
  offline:
    cloning: null
    adaptive: null
    cql: 0.0
    cql_actions: 4
    fade_steps: auto
    online_rate: 0.25
  base:
    policy: null
    kind: auto
    scale: null
    ramp_steps: null
    deviations: null
    chunk: null
    played: null
    noise: null
    width: null
    blocks: null
    lr: 0.002
    updates: null
    batched: false
    saved: {}
  normalization:
    default: auto
    per_key: {}
  schedule:
    updates: auto
    final_factor: 0.1
    shape: linear
  federation:
    every: null
    proximal: 0.0
  losses: null
  discount: null
  n_step: null
  updates_per_step: null
  backend: auto
  fast: false
  privileged: null
  spec: null
data:
  dataset: null
  env: Pendulum-v1
  eval_env: null
  index_dir: null
  clients: null
  personal: false
  batch_size: 4
  num_envs: 1
  random_steps: 10
  max_env_steps: null
  eval_episodes: 1
  updates_per_epoch: null
  frame_stack: 1
  image_size: null
  action_low: null
  action_high: null
  discrete_actions: null
  history: 1
  goals:
    relabel: null
    horizon: 100
    moving_share: 0.5
    noise: 1.0
  read:
    keys: null
    image_size: null
    episodes: null
    skip_episodes: null
    done: auto
    reward: null
    action: null
    out_of_bounds: error
    time_limit: null
    observation_after_action: false
    cache: null
    cache_dir: null
    extras: null
    episode: null
    step: null
    terminated: null
    truncated: null
    decimal: null
    encoding: null
    sheet: null
  sampling:
    clients: size
    public_share: 0.1
    dataset_share: 0.5
    recency: null
  buffer:
    capacity: null
    directory: null
    on_device: null
  gym:
    kwargs: {}
    max_episode_steps: 5
    asynchronous: false
    eval_copies: 10
    max_points: 128
    action_repeat: 1
    pixels: false
    keep_state: false
    wrappers: []
  extras: null
  sampler: null
  transforms: null
  collector: null
  realtime:
    rate: null
    listen: null
    certificate: null
    key: null
    folder: null
    patience: 300.0
trust: false
model_class: null
data_class: null
init_from: null
ckpt_path: null
