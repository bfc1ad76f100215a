"""How Numba compiles the kernels, and the functions that they call."""

import numba

# Nothing in a kernel allocates, so reference counting would be pure cost.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

inline = numba.njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)
