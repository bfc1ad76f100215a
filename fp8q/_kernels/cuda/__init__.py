"""The GPU back end. Triton compiles the kernels in `programs`, and the CUDA driver runs them.

Nothing here imports torch, and only a kernel's first use on a machine imports Triton.
"""
