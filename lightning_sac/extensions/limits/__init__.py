"""Limits on costs and on how fast actions change, and a loss for smoothness."""
