"""The default update without autograd, as numba kernels between matrix products.

Arrays are `[E, features, B]`. With the batch last, batch statistics are sums along a row, and every loop has
a long contiguous axis however few features there are.
"""
