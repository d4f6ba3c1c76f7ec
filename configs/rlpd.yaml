# Demonstrations plus online learning, after RLPD (arXiv:2302.02948). Give --data.dataset and --data.env.
# Half of each batch is demonstrations, and the target has no entropy bonus, which would drown a sparse reward.
# Departures, to suit a CPU: two critics for ten and one update a step for twenty (add --config redq for those),
# three-step returns, and a warm-up near the demonstrations (--data.handover 0 gives the random one).
model:
  critic:
    entropy_backup: false
  n_step: 3
data:
  sampling:
    dataset_share: 0.5
