# From the logs of a plant under PID control: give --data.dataset, its columns and a reward.
# It learns a model of the plant, and in that model a correction to the logs' controller.
trainer:
  max_steps: 30000
model:
  discount: 0.95
  schedule:
    updates: 30000
    shape: cosine
data:
  plant:
    enabled: true
  eval_episodes: 64
  updates_per_epoch: 5000
