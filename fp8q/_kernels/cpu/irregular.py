"""Decoding codes that have zero points, scattered groups or a scale for each column.

Only other tools write these, so both back ends decode them here, on the host.
"""

from typing import Any

import numpy as np

from fp8q._kernels.cpu.kernel import find_kernel
from fp8q._kernels.interface import Coded, Dense


def dequantize(coded: Coded, values: Dense) -> None:
    """As `Kernels.dequantize`."""
    if coded.g_idx is None and coded.column_scales is None:
        block = coded.block[0] or values.rows, coded.block[1] or values.columns
        kernel = find_kernel("irregular.zero_points_kernel", values.dtype, coded.dtype)
        kernel(values.data, coded.codes, coded.scales, coded.zeros, block)
        return
    scratch = np.zeros((2, values.columns), np.float32)
    kernel = find_kernel("irregular.by_column_kernel", values.dtype, coded.dtype)
    kernel(values.data, coded.codes, _tables(coded, values), scratch)


def _tables(coded: Coded, values: Dense) -> tuple[Any, ...]:
    zeros = np.empty((0, 0, 0), np.float32) if coded.zeros is None else coded.zeros
    g_idx = np.empty((0, 0), np.uint32) if coded.g_idx is None else coded.g_idx
    column_scales = np.empty((0, 0), np.float32) if coded.column_scales is None else coded.column_scales
    return coded.scales, zeros, g_idx, column_scales, coded.block[0] or values.rows, coded.block[1] or values.columns
