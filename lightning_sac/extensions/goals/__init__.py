"""Tasks with goals, and hindsight relabelling."""
