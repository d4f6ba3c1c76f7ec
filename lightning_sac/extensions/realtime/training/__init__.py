"""The learner's side."""
