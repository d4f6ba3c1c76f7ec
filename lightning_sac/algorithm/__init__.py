"""The parts of an update: loss terms, target networks and running statistics."""
