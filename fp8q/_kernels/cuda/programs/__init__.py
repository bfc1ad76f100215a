"""The Triton kernels. Each takes its pointers, then its run-time sizes, then a `Spec` of compile-time constants."""
