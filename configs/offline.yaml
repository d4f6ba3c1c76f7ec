# Learn from a data set alone: give --data.dataset. It uses adaptive cloning in place of a base policy, in a
# longer run whose learning rates decay, which steadies the last weights.
trainer:
  max_steps: 30000
model:
  offline:
    adaptive: true
  schedule:
    updates: 30000
    shape: cosine
