"""Images as observations."""
