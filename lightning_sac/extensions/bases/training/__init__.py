"""A base policy in a run."""
