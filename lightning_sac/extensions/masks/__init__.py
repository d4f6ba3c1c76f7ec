"""Action masks: which choices an observation allows."""
