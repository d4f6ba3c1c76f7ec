"""Running on other projects' runtimes. Each needs an extra."""
