"""Moved to `compat.py`."""

from lightning_sac.training.compat import restore_loop, shorten_loop

__all__ = ["restore_loop", "shorten_loop"]
