"""Storing transitions, and drawing batches from them."""
