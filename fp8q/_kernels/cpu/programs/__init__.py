"""The Numba kernels. A `*_kernel` function takes constants, and returns the function that is compiled for them.

A kernel takes arrays, integers and tuples of those, and returns an integer or nothing.
"""
