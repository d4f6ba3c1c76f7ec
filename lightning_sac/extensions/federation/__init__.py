"""Ranks that train alone, and average their models now and then."""
