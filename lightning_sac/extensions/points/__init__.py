"""Point sets as observations."""
