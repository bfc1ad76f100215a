"""Some rows of a source and of its quantized form, both in fp32."""

import numpy as np
from numpy.typing import NDArray

from fp8q._dtypes import F32
from fp8q._executor.packing import as_floats
from fp8q._kernels.interface import ChannelFactors, Coded, Dense, Floats, Kernels
from fp8q._verification.blocks import Blocks

Rows = NDArray[np.intp]


def decode(kernels: Kernels, values: Dense, coded: Coded, rows: Rows) -> tuple[Floats, Floats]:
    """These rows of one matrix, in the source and in the output."""
    source = as_floats(values.data[0, rows], values.dtype.name)
    return source, _dequantize(kernels, _select(coded, rows, values.rows), values.columns)


def decode_blocks(kernels: Kernels, values: Dense, coded: Coded, rows: Rows, factors: ChannelFactors | None) -> Blocks:
    """As `decode`, cut into the blocks that share a scale. `factors` multiply the source."""
    columns, chosen = values.columns, _select(coded, rows, values.rows)
    source = as_floats(values.data[0, rows], values.dtype.name)
    if factors:
        source *= factors.rows[rows, None] * factors.columns
    if coded.column_scales is not None:  # a block has one scale only without them
        source /= np.where(coded.column_scales == 0, 1, coded.column_scales)
    output = _dequantize(kernels, chosen._replace(column_scales=None), columns)
    order, edges = coded.groups(columns)
    blocks = Blocks(_cut(source, order, edges), _cut(output, order, edges), np.abs(chosen.scales[0])[..., None])
    if coded.zeros is None:
        return blocks
    codes = _dequantize(kernels, Coded(chosen.codes, np.ones_like(chosen.scales), chosen.dtype, chosen.block), columns)
    return blocks._replace(extreme=np.abs(_cut(codes, order, edges)) >= coded.dtype.qmax)


def _select(coded: Coded, rows: Rows, count: int) -> Coded:
    """Some of one matrix's `count` rows, each with scales of its own."""
    block_rows, block_cols = coded.block
    blocks = rows // (block_rows or count)
    zeros = None if coded.zeros is None else coded.zeros[0, blocks][None]
    codes, scales = coded.codes[0, rows][None], coded.scales[0, blocks][None]
    return coded._replace(codes=codes, scales=scales, zeros=zeros, block=(1, block_cols))


def _dequantize(kernels: Kernels, coded: Coded, columns: int) -> Floats:
    output = np.empty((coded.codes.shape[1], columns), np.float32)
    kernels.dequantize(coded, Dense(output.view(np.uint8)[None], F32))
    return output


def _cut(rows: Floats, order: NDArray[np.uint32] | None, edges: NDArray[np.intp]) -> Floats:
    """[rows, columns] as [rows, blocks, width]. Zeros fill the blocks that are shorter than the rest."""
    columns, width = rows.shape[1], int(np.diff(edges).max())
    if order is not None:
        places = edges[:-1, None] + np.arange(width)
        return np.where(places < edges[1:, None], rows[:, order.take(places, mode="clip")], np.float32(0))
    if missing := -columns % width:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    return rows.reshape(len(rows), -1, width)
