"""The encoders of point sets."""
