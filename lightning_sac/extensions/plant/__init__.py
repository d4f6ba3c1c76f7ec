"""A model of a plant, learned from its logs, to train in."""
