"""The encoders of images."""
