# The default with networks twice as wide, one-step returns, and rates that fall to a tenth over 100,000
# updates. It gives the widths of a long run to one without limits. A step costs about twice as much.
model:
  actor:
    hidden: [128, 128]
  critic:
    hidden: [256, 256]
  schedule:
    updates: 100000
  n_step: 1
  grow: false
