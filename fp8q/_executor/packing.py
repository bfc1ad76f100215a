"""Quantized matrices, between the form that a format stores and the one form that the kernels take."""

from functools import cache
from math import lcm, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8q._checkpoint.folder import Folder, Paths
from fp8q._checkpoint.header import DTYPE_BITS, Tensor
from fp8q._dtypes import E4M3, E8M0, DType
from fp8q._executor import words
from fp8q._executor.views import Locator, TensorView, WorkerBuffer
from fp8q._kernels.config import TILE_ROWS, swizzled_shape
from fp8q._kernels.interface import MAX_GLOBAL_SCALE, Bytes, Coded, Context, Floats
from fp8q._kernels.swizzle import swizzle, unswizzle
from fp8q._schemes import WHOLE
from fp8q._weights import CUTS, Cut, Encoding, Part, Role

Stored = dict[Role, Bytes]  # some rows of a part, with one matrix for each weight in every array


class Unpacked(NamedTuple):
    """Codes and scales as the kernels write them, with the global scale still apart."""

    codes: Bytes  # [matrices, rows, bytes in a row]; 4-bit codes have the even column in the low nibble
    scales: Bytes  # [matrices, rows of blocks, bytes in a row], as the scheme's scale type and not swizzled
    global_scale: Floats | None  # [matrices, 1, 1]
    # As in `Coded`. Zero points that are all zero, and groups that are in order, count as none.
    zeros: Floats | None = None
    g_idx: NDArray[np.uint32] | None = None
    column_scales: Floats | None = None


class MatrixFault(Exception):
    """The stored values of one of a chunk's matrices cannot be used. The worker knows whose they are."""

    def __init__(self, faulty: NDArray[np.bool_], text: str) -> None:
        """`faulty` has the matrices on its first axis. `text` follows the weight's name in the message."""
        self.matrix, self.text = int(np.argwhere(faulty)[0, 0]), text


def row_multiple(encoding: Encoding) -> int:
    """A matrix may be cut at the multiples of this many rows."""
    multiple = TILE_ROWS if encoding.scheme.swizzled else encoding.scheme.block[0] or 1
    shares_words = encoding.zeros is not None and encoding.zeros.along == "outputs"
    return lcm(multiple, encoding.codes_per_word) if shares_words else multiple


def part_views(paths: Paths, part: Part, encoding: Encoding) -> list[TensorView]:
    """One view for each of the part's stored tensors, except those that are constants of the format."""
    return [_view(paths, part, encoding, role) for role in part.module.computed_roles]


def _view(paths: Paths, part: Part, encoding: Encoding, role: Role) -> TensorView:
    scheme, tensor, tile_rows = encoding.scheme, part.module.tensors[role], 1
    locator = Locator(part.module_index, role)
    packing = {"codes": encoding.packing, "zeros": encoding.zeros}.get(role)
    shares_words = packing is not None and packing.along == "outputs"
    slot, slots = (part.slot, part.slots) if prod(tensor.shape) > 1 else (0, 1)  # a stack may have one scale for all
    size = tensor.size // slots
    is_one_value = CUTS[role] is Cut.BY_BLOCK and scheme.block == (WHOLE, WHOLE)
    if encoding.packing.inputs_first and CUTS[role] is not Cut.BY_MATRIX and not is_one_value:
        bits = scheme.codes.bits if shares_words else DTYPE_BITS[tensor.dtype]
        rows = tensor.shape[-2]
        copies = 3 if shares_words else 2
        return TensorView(paths, locator, slot * size, rows, size // rows, column_bits=bits, copies=copies)
    if shares_words:
        rows, block_rows = tensor.shape[-2], encoding.codes_per_word
    elif CUTS[role] is Cut.BY_ROW:
        rows, block_rows = tensor.shape[:3][-2], 1  # a fourth axis only divides each row into blocks
    elif CUTS[role] is Cut.BY_BLOCK:
        grid = scheme.grid(part.rows, part.columns)
        rows, block_rows = grid[0], scheme.block[0]
        if scheme.swizzled:
            rows, tile_rows = swizzled_shape(*grid)[0], TILE_ROWS
    else:
        rows, block_rows = 1, WHOLE
    return TensorView(paths, locator, slot * size, rows, size // rows, block_rows, tile_rows=tile_rows)


def unpack(stored: Stored, part: Part, encoding: Encoding, rows: int, buffer: WorkerBuffer) -> Unpacked:
    """Read `rows` rows of a part, leaving `stored` as it is."""
    scheme, tensors = encoding.scheme, part.module.tensors
    codes = stored["codes"]
    if encoding.packing.inputs_first:
        codes = words.rows_of_codes(codes, encoding, buffer)
    if codes.shape[2] > (width := scheme.codes.row_bytes(part.columns)):  # padded to a whole word or block
        codes = codes[..., :width].copy()
    global_scale = zeros = g_idx = column_scales = None
    if "global_scale" in stored:
        global_scale = as_floats(stored["global_scale"], tensors["global_scale"].dtype)
    if encoding.zeros:
        zeros = words.zero_points(stored["zeros"], encoding.zeros, scheme.codes.bits, rows)
        zeros = zeros if zeros.any() else None
    if "g_idx" in stored:
        g_idx = _scattered_groups(stored["g_idx"], part, encoding)
    if "column_scales" in stored:
        column_scales = as_floats(stored["column_scales"], tensors["column_scales"].dtype)[:, 0]
    scales = _unpack_scales(stored, part, encoding, rows, buffer)
    codes = _convert_fields(codes, encoding, in_place=codes is not stored["codes"])
    return Unpacked(codes, scales, global_scale, zeros, g_idx, column_scales)


def _unpack_scales(stored: Stored, part: Part, encoding: Encoding, rows: int, buffer: WorkerBuffer) -> Bytes:
    scheme = encoding.scheme
    if "scales" not in stored:  # the weight was only cast
        return np.ones((len(stored["codes"]), 1, 1), np.float32).view(np.uint8)
    scales, dtype = stored["scales"], part.module.scales.dtype
    if encoding.packing.inputs_first and scheme.block != (WHOLE, WHOLE):
        scales = words.transposed(scales, DTYPE_BITS[dtype] // 8, buffer)
    if scheme.swizzled:
        scales = unswizzle(scales, *scheme.grid(rows, part.columns))
    return as_floats(scales, dtype).view(np.uint8) if scheme.scales.bits > 8 else scales


def _scattered_groups(stored: Bytes, part: Part, encoding: Encoding) -> NDArray[np.uint32] | None:
    g_idx = stored.view(np.uint32)[:, 0]
    group_size = encoding.scheme.block[1] or part.columns
    in_order = np.arange(part.columns, dtype=np.uint32) // group_size
    if (g_idx == in_order).all():
        return None
    if (outside := g_idx > in_order[-1]).any():
        raise MatrixFault(outside, "has a g_idx that names a group with no scale. Download or copy it again.")
    return g_idx


def require_regular(unpacked: Unpacked) -> None:
    """Raise for codes that cannot be repacked, although their config says that they can."""
    remedy = "Run `fp8q dequantize` on it, or start from the unquantized model."
    if unpacked.zeros is not None:
        raise MatrixFault(unpacked.zeros != 0, f"has zero points, though its config calls it symmetric. {remedy}")
    if unpacked.g_idx is not None:
        scattered = unpacked.g_idx != np.sort(unpacked.g_idx)
        faulty = scattered if scattered.any() else np.ones_like(scattered)
        raise MatrixFault(faulty, f"has scattered groups, though its config says that they are in order. {remedy}")


def pack(unpacked: Unpacked, part: Part, encoding: Encoding, stored: Stored) -> None:
    """Fill `stored`: the inverse of `unpack`. An array that the kernels have written in place is not copied."""
    scheme, scales = encoding.scheme, unpacked.scales
    if scheme.swizzled:
        scales = swizzle(scales)
    if scheme.scales.bits > 8:
        scales = from_floats(scales, part.module.scales.dtype)
    arrays: Stored = {"codes": _convert_fields(unpacked.codes, encoding), "scales": scales}
    if unpacked.global_scale is not None:
        arrays["global_scale"] = unpacked.global_scale.view(np.uint8)
    for role, array in arrays.items():
        if array is not stored[role]:
            stored[role][:] = array


def scales_buffer(stored: Stored, part: Part, encoding: Encoding) -> Bytes:
    """Where the kernels should write these rows' scales: in place, unless the format stores another form."""
    scheme = encoding.scheme
    if not scheme.swizzled and part.module.scales.dtype == scheme.scales.container:
        return stored["scales"]
    count, rows, _ = stored["codes"].shape
    grid_rows, grid_columns = scheme.grid(rows, part.columns)
    return np.empty((count, grid_rows, scheme.scales.row_bytes(grid_columns)), np.uint8)


def to_coded(unpacked: Unpacked, encoding: Encoding) -> Coded:
    """What the kernels decode: the scales as floats, with any global scale folded in."""
    scheme = encoding.scheme
    scales = scale_values(unpacked.scales, scheme.scales)
    if (global_scale := unpacked.global_scale) is not None:
        with np.errstate(all="ignore"):  # a damaged scale shows up as error, not as a warning
            scales = scales / global_scale if encoding.global_scale_divides else scales * global_scale
    irregular = unpacked.zeros, unpacked.g_idx, unpacked.column_scales
    return Coded(unpacked.codes, scales, scheme.codes, scheme.block, *irregular)


def scale_values(scales: Bytes, dtype: DType) -> Floats:
    return _byte_values(dtype).take(scales) if dtype.bits == 8 else scales.view(np.float32)


def shared_contexts(encoding: Encoding, amaxes: list[float]) -> list[Context]:
    """The kernels' contexts for weights whose fused sets have these largest magnitudes."""
    if not encoding.scheme.has_global_scale:
        return list(map(Context, amaxes))
    largest_product = np.float32(E4M3.qmax * encoding.scheme.codes.qmax)
    floored = np.maximum(np.array(amaxes, np.float32), largest_product / np.float32(MAX_GLOBAL_SCALE))
    floored[np.equal(amaxes, 0)] = largest_product
    ones = [1.0] * len(amaxes)
    if encoding.global_scale_divides:
        return list(map(Context, amaxes, ones, (largest_product / floored).tolist()))
    return list(map(Context, amaxes, (floored / largest_product).tolist(), ones))


def global_scales(contexts: list[Context], encoding: Encoding) -> Floats | None:
    """[matrices, 1, 1]: the global scales that these contexts stand for, if the scheme has any."""
    if not encoding.scheme.has_global_scale:
        return None
    values = [context.divisor if encoding.global_scale_divides else context.multiplier for context in contexts]
    return np.array(values, np.float32).reshape(-1, 1, 1)


def _convert_fields(codes: Bytes, encoding: Encoding, in_place: bool = False) -> Bytes:
    """To or from the stored form, since each step is its own inverse. Little-endian words need no step."""
    packing = encoding.packing
    if packing.high_nibble_first:
        codes = (codes << np.uint8(4)) | (codes >> np.uint8(4))
    if packing.offset:
        sign_bits = 0x88 if encoding.scheme.codes.bits == 4 else 0x80  # adding half the range flips them
        codes = np.bitwise_xor(codes, np.uint8(sign_bits), out=codes if in_place else None)
    return codes


def as_floats(raw: Bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(np.float16).astype(np.float32) if dtype == "F16" else raw.view(np.float32)


def read_tensor(folder: Folder, tensor: Tensor) -> Floats:
    """All of a small float tensor's values."""
    return as_floats(np.frombuffer(folder.read(tensor.file, tensor.offset, tensor.size), np.uint8), tensor.dtype)


def from_floats(raw: Bytes, dtype: str) -> Bytes:
    """The bytes of fp32 values as `dtype`, which holds them exactly."""
    if dtype == "BF16":
        return (raw.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return raw.view(np.float32).astype(np.float16).view(np.uint8) if dtype == "F16" else raw


@cache
def _byte_values(dtype: DType) -> Floats:
    """What each byte of an E8M0 or E4M3 scale stands for."""
    byte = np.arange(256)
    if dtype == E8M0:
        return np.where(byte == 255, np.nan, 2.0 ** (byte - dtype.bias)).astype(np.float32)
    exponent, mantissa = np.divmod(byte & 127, 2**dtype.mantissa_bits)
    significand = mantissa / 2**dtype.mantissa_bits + (exponent > 0)
    magnitude = significand * 2.0 ** (np.maximum(exponent, 1) - dtype.bias)
    sign = np.where(byte > 127, -1, 1)
    return (np.where(magnitude > dtype.qmax, np.nan, magnitude) * sign).astype(np.float32)
