"""Choosing a graph encoder, and looking at its graphs."""
