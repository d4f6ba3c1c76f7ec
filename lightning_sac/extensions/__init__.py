"""One folder for each feature. Only the `build.py` files, the commands and the public exports import them."""
