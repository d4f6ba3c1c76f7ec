"""Simulators that step many environments in one call, as NumPy arrays or as tensors on a device."""
