"""What a run needs around the algorithm. Nothing below this package imports Lightning."""
