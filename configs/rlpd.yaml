# Demonstrations plus online learning, after RLPD (arXiv:2302.02948). Give --data.dataset and --data.env.
# Half of each batch is demonstrations, and the target has no entropy bonus, which would drown a sparse reward.
# Departures, to suit a CPU: two critics for ten and one update a step for twenty (add --config redq for those),
# and three-step returns. The warm-up is random, as in the paper. On a machine, add --data.handover 1000.
model:
  critic:
    entropy_backup: false
  n_step: 3
data:
  handover: 0
  sampling:
    dataset_share: 0.5
