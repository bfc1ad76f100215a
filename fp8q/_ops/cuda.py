"""The ops on CUDA tensors: launches on torch's current stream, with no wait and no copy to the host."""

from functools import lru_cache

import torch
from torch import Tensor

from fp8q._kernels.config import KernelConfig
from fp8q._kernels.cuda import plans
from fp8q._kernels.cuda.gpu import find_gpu
from fp8q._kernels.cuda.launch import ALIGNMENT, Factors, Launch, Pages
from fp8q._kernels.cuda.tiling import Matrices, ceil_div
from fp8q._ops import internals
from fp8q._ops.options import COLUMN_ALIGNMENTS, COLUMNS, VALUE_TYPES, CodedTensor, Nvfp4Results, Options, fp4_config
from fp8q._ops.recording import empty, thread, zeros
from fp8q._schemes import MXFP4, NVFP4, WHOLE


def run(launch: Launch, *tensors: Tensor) -> None:
    """Queue the launch on torch's current stream, with the tensors as its first pointers."""
    index = tensors[0].get_device()
    start = find_gpu(index).prepare(launch, len(tensors))
    start(internals.current_stream(index), [tensor.data_ptr() for tensor in tensors])
    if thread.recording:
        thread.recording.launches.append((start, tensors))


def _aligned(*tensors: Tensor) -> bool:
    return not any(tensor.data_ptr() % ALIGNMENT for tensor in tensors)


def _as_rows(x: Tensor) -> tuple[Tensor, int | None]:
    """The values and the stride of their rows. They are copied only if no one stride describes them."""
    if x.is_contiguous():
        return x, None
    rows = x.reshape(-1, x.shape[-1])
    return (rows, rows.stride(0)) if rows.stride(1) == 1 else (rows.contiguous(), None)


def _split(shape: torch.Size, batched: bool) -> tuple[int, int, int]:
    """Rows, columns and batches. Unless `batched`, leading dimensions count as rows."""
    columns = shape[-1] if shape else 1
    rows = shape[-2] if batched and len(shape) > 1 else shape.numel() // columns
    return rows, columns, shape.numel() // (rows * columns)


@lru_cache(maxsize=1024)
def _plan(shape: torch.Size, dtype: torch.dtype, row_stride: int | None, aligned: bool, options: Options) -> Launch:
    column_major = options.layout in COLUMN_ALIGNMENTS and len(shape) > 1
    rows, columns, batches = _split(shape, batched=column_major or options.block_rows > 1)
    padding, strides = -columns % options.alignment, None
    if column_major:
        height = rows + -rows % COLUMN_ALIGNMENTS[options.layout]
        strides = height * ceil_div(columns, options.block_cols), 1, height
    matrices = Matrices(
        VALUE_TYPES[dtype], rows, columns, batches, row_stride, padding, strides, options.swizzled, aligned=aligned
    )
    return plans.quantize(matrices, options.config, Factors(options.eps), pdl=options.pdl)


def _partial_amaxes(x: Tensor, pdl: bool = True) -> Tensor:
    """The amax of each program's share of a contiguous x."""
    amaxes = empty(x, (plans.AMAX_PROGRAMS,), torch.float32)
    run(plans.amax(VALUE_TYPES[x.dtype], x.numel(), _aligned(x), pdl), x, amaxes)
    return amaxes


def quantize(x: Tensor, codes: Tensor, scales: Tensor, options: Options) -> None:
    amaxes = []
    if options.block_rows == WHOLE:
        x = x.contiguous()
        amaxes = [_partial_amaxes(x, options.pdl)]
    rows, row_stride = _as_rows(x)
    run(_plan(x.shape, x.dtype, row_stride, _aligned(rows, codes), options), rows, codes, scales, *amaxes)


def find_amaxes(weight: Tensor) -> Tensor:
    """[matrices]: the largest magnitude in each matrix of a contiguous weight."""
    matrices = weight.view(-1, *weight.shape[-2:]).unbind()
    found = weight.new_empty((len(matrices), plans.AMAX_PROGRAMS), dtype=torch.float32)
    for matrix, partial in zip(matrices, found.unbind(), strict=True):
        run(plans.amax(VALUE_TYPES[weight.dtype], matrix.numel(), _aligned(matrix), True), matrix, partial)
    return found.amax(1)


@lru_cache(maxsize=1024)
def _weight_plan(shape: torch.Size, dtype: torch.dtype, aligned: bool, config: KernelConfig, shared: bool) -> Launch:
    matrices = Matrices(VALUE_TYPES[dtype], *_split(shape, batched=True), aligned=aligned)
    return plans.quantize(matrices, config, None if shared else Factors(), pdl=True)


def quantize_weight(
    weight: Tensor, codes: Tensor, scales: Tensor, config: KernelConfig, contexts: Tensor | None
) -> None:
    """Fill `codes` and `scales` from a contiguous weight. `contexts` is from `_in_memory.weights.shared_contexts`."""
    if contexts is None:
        run(_weight_plan(weight.shape, weight.dtype, _aligned(weight, codes), config, False), weight, codes, scales)
        return
    by_matrix = (tensor.view(len(contexts), -1).unbind() for tensor in (weight, codes, scales, contexts))
    for tensors in zip(*by_matrix, strict=True):
        run(_weight_plan(weight.shape[-2:], weight.dtype, _aligned(*tensors[:2]), config, True), *tensors)


def _as_fp4_rows(x: Tensor, codes: Tensor, swizzled: bool = False) -> tuple[Tensor, Matrices]:
    rows, row_stride = _as_rows(x)
    sizes = _split(x.shape, batched=False)
    return rows, Matrices(VALUE_TYPES[x.dtype], *sizes, row_stride, swizzled=swizzled, aligned=_aligned(rows, codes))


def quantize_mxfp4(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    rows, matrices = _as_fp4_rows(x, codes)
    run(plans.quantize_fp4(matrices, fp4_config(MXFP4, x.dtype)), rows, codes, scales)


def quantize_nvfp4(x: Tensor, given: Tensor | None, results: Nvfp4Results, *, divides: bool, swizzled: bool) -> None:
    codes, scales, global_scale = results
    if given is None:
        x = x.contiguous()
    source = _partial_amaxes(x) if given is None else given
    rows, matrices = _as_fp4_rows(x, codes, swizzled)
    launch = plans.quantize_fp4(matrices, fp4_config(NVFP4, x.dtype), divides, from_amaxes=given is None)
    run(launch, rows, codes, scales, source, global_scale)


def quantize_columns(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    if x.mT.is_contiguous() or max(x.shape) >= 2**31:  # laid out as the codes are, or beyond the kernel's strides
        quantize(x.mT, codes, scales, Options(codes.dtype, 1, WHOLE))
        return
    x = x.contiguous()
    matrices = Matrices(VALUE_TYPES[x.dtype], *_split(x.shape, batched=True), aligned=_aligned(x))
    launch, words = plans.columns(matrices, COLUMNS, find_gpu(x.get_device()).multiprocessors, pdl=True)
    run(launch, x, codes, scales, zeros(x, (words,), torch.int32))


def dequantize(coded: CodedTensor, values: Tensor) -> None:
    """Fill `values` in one launch. The kernel reads the scales in place, whatever their type and strides."""
    codes, config, transposed = coded.codes.contiguous(), coded.config, coded.transposed
    scales = coded.scales.contiguous() if coded.swizzled else coded.scales
    strided = not scales.is_contiguous()
    shape = values.mT.shape if transposed else values.shape
    rows, columns, batches = _split(shape, batched=transposed or strided or config.block[0] > 1)
    if strided:
        scales = scales.reshape(batches, -1, scales.shape[-1])
    matrices = Matrices(
        VALUE_TYPES[values.dtype],
        rows,
        columns,
        batches,
        row_stride=rows if transposed else None,
        scale_strides=(scales.stride(0), scales.stride(1), scales.stride(2)) if strided else None,
        swizzled=coded.swizzled,
        transposed=transposed,
        aligned=_aligned(codes),
    )
    launch = plans.dequantize(matrices, config, divides=coded.global_scale_divides, pdl=True)
    run(launch, values, codes, scales, *([] if coded.global_scale is None else [coded.global_scale]))


def compact_page_table(table: Tensor, starts: Tensor, indices: Tensor) -> None:
    bits = tuple(8 * tensor.element_size() for tensor in (table, starts, indices))
    run(plans.page_table(len(table), Pages(table.shape[1], indices.numel()), bits), table, starts, indices)


def swizzle_into(scales: Tensor, swizzled: Tensor) -> None:
    run(plans.swizzle(*scales.shape, False), scales.contiguous(), swizzled)


def unswizzle_into(swizzled: Tensor, scales: Tensor) -> None:
    run(plans.swizzle(*scales.shape, True), scales, swizzled.contiguous())
