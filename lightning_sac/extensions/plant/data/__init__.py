"""Identifying a plant and its controller from logs."""
