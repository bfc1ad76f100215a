"""Sizes that the kernels share with the code that allocates their scratch arrays."""

LANES = 16  # in a vector
QUANTIZE_SCRATCH_ROWS = 9
FEEDBACK_SCRATCH_ROWS = 3
