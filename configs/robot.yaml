# A robot with a sparse reward, a few demonstrations and a person who steps in, after HIL-SERL (arXiv:2410.21845).
# Give --data.dataset, --data.env and --data.realtime.rate. Steps are dear, so each is learned from several times,
# and few of them go to the warm-up or to validation.
# One departure: a cloning loss for the first few hundred steps, while the policy takes over from the demonstrations.
model:
  offline:
    cloning: 0.4
    fade_steps: 100
  critic:
    entropy_backup: false
  temperature:
    initial: 0.01
  discount: 0.97
  n_step: 3
  updates_per_step: 4
data:
  random_steps: 100
  eval_episodes: 5
  updates_per_epoch: 10000
