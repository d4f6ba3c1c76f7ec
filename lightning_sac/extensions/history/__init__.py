"""Observations that reach back: the latest frames, states and actions."""
