"""Putting stored tensors together into a weight, with the checks that every format shares."""

from collections.abc import Collection
from math import prod

from msgspec import structs

from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import BYTE_CODES, E4M3, E8M0, F32, FLOATS, INT4, INT8, DType
from fp8q._formats.format import Fault, Unsupported, scales_shape
from fp8q._schemes import INT4_GROUP, SCHEMES, WHOLE, Scheme, find_scheme
from fp8q._weights import Encoding, Module, Packing, Quantized

_SCALE_DTYPES = {F32: tuple(FLOATS), E8M0: ("U8", E8M0.name), E4M3: (E4M3.name, "U8")}
_BY_PARTS = {(s.codes, s.block, s.scales): s for s in SCHEMES.values() if not (s.swizzled or s.transposed)}


def describe(codes: DType, block: tuple[int, int], scales: DType) -> Scheme:
    """The scheme that another tool used, which need not be one that fp8q writes."""
    if known := _BY_PARTS.get((codes, block, scales)):
        return known
    if codes == INT4 and block[0] == 1 and block[1] != WHOLE:
        return find_scheme(INT4_GROUP.name, block[1])
    family = {INT4: "int4", INT8: "int8", E4M3: "fp8"}.get(codes, "fp4" if codes.bits == 4 else codes.torch_name)
    granularity = {(WHOLE, WHOLE): "tensor", (1, WHOLE): "row"}.get(block, "group" if block[0] == 1 else "block")
    return Scheme(f"{family}-{granularity}", codes, block, scales)


def integer_scheme(codes: DType, group_size: object) -> Scheme:
    """The scheme for a `group_size` in GPTQ's or AWQ's config, where -1 stands for a whole row."""
    if type(group_size) is not int or not (group_size == -1 or (group_size > 0 and group_size % 8 == 0)):
        raise Unsupported(f"groups of {group_size}")
    return describe(codes, (1, WHOLE if group_size == -1 else group_size), F32)


def in_words(codes: DType) -> Packing:
    """Integers without a sign in 32-bit words, lowest first."""
    return Packing("I32", offset=2 ** (codes.bits - 1))


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    """The same bytes under another shape, or the tensor as it is if they do not fill that."""
    return structs.replace(tensor, shape=shape) if prod(shape) == prod(tensor.shape) else tensor


def is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype in BYTE_CODES and tensor.dtype != INT8.name


def companion(tensors: dict[str, Tensor], codes: Tensor, *names: str) -> Tensor:
    found = next((tensors[name] for name in names if name in tensors), None)
    if found is None:
        raise Fault(f"{codes.name} holds {codes.dtype} codes, but {names[0]} is missing")
    return found


def assemble(name: str, dtype: str, encoding: Encoding, module: Module, columns: int | None = None) -> Quantized:
    scheme, codes, scales = encoding.scheme, module.codes, module.scales
    if codes.dtype != encoding.word or len(codes.shape) not in (2, 3) or 0 in codes.shape:
        raise Fault(f"{codes.name} is {codes.dtype} {list(codes.shape)}, not a matrix of {scheme.name} codes")
    shape = (*codes.shape[:-1], columns or codes.shape[-1] * encoding.codes_per_word)
    if encoding.words(shape[-1]) != codes.shape[-1]:
        raise Fault(f"{codes.name} has the shape {list(codes.shape)}, which does not hold {shape[-1]} columns")
    expected = scales_shape(scheme, shape)
    # Formats spell a lone scale as [], [1] or [1, 1], and a transposed scheme's as a flat list.
    flat = scheme.block == (WHOLE, WHOLE) or scheme.transposed
    shared = scheme.block == (WHOLE, WHOLE) and prod(scales.shape) == 1  # by all of a stack's matrices
    if not shared and (prod(scales.shape) != prod(expected) or (scales.shape != expected and not flat)):
        raise Fault(f"{scales.name} has the shape {list(scales.shape)}, but {scheme.name} needs {list(expected)}")
    if scales.dtype not in _SCALE_DTYPES[scheme.scales]:
        raise Fault(f"{scales.name} is {scales.dtype}, but {scheme.name} needs {scheme.scales.container}")
    scale = module.tensors.get("global_scale")
    if scale and (scale.dtype not in FLOATS or prod(scale.shape) != prod(shape[:-2])):
        raise Fault(f"{scale.name} is {scale.dtype} {list(scale.shape)}, not one float for each matrix")
    if zeros := module.tensors.get("zeros"):
        assert encoding.zeros
        rows = encoding.words(expected[-2]) if encoding.zeros.along == "outputs" else expected[-2]
        module.tensors["zeros"] = zeros = reshaped(zeros, *expected) if flat else zeros
        _require(zeros, [str(encoding.zeros.word)], (*expected[:-2], rows, expected[-1]))
    _require(module.tensors.get("g_idx"), ["I32"], shape[-1:])
    _require(module.tensors.get("column_scales"), FLOATS, shape[-1:])
    return Quantized(name, dtype, shape, encoding, [module])


def assemble_inputs_first(dtype: str, encoding: Encoding, module: Module) -> Quantized:
    """As `assemble`, for integer codes whose tensors are all stored transposed, as GPTQ and AWQ do."""
    codes, per_word = module.codes, encoding.codes_per_word
    inputs, outputs = codes.shape
    if encoding.packing.along == "inputs":
        inputs *= per_word
    else:
        outputs *= per_word
    groups = encoding.scheme.grid(outputs, inputs)[1]
    _require(module.scales, FLOATS, (groups, outputs))
    _require(module.tensors["zeros"], ["I32"], (groups, encoding.words(outputs)))
    _require(module.tensors.get("g_idx"), ["I32"], (inputs,))
    return Quantized(f"{module.name}.weight", dtype, (outputs, inputs), encoding, [module])


def assemble_stack_inputs_first(dtype: str, encoding: Encoding, module: Module) -> Quantized:
    """As `assemble`, for a stack whose codes and scales are [experts, inputs, outputs], with one scale for it all."""
    scheme, codes = encoding.scheme, module.codes
    if codes.dtype != encoding.word or 0 in codes.shape:
        raise Fault(f"{codes.name} is {codes.dtype} {list(codes.shape)}, not a stack of {scheme.name} codes")
    experts, words, outputs = codes.shape
    inputs = words * encoding.codes_per_word
    shared = module.tensors.get("global_scale", module.scales)
    if shared.dtype not in FLOATS or prod(shared.shape) not in (1, experts):
        raise Fault(f"{shared.name} is {shared.dtype} {list(shared.shape)}, not one float for each matrix")
    if scheme.has_global_scale:
        _require(module.scales, _SCALE_DTYPES[scheme.scales], (experts, scheme.grid(outputs, inputs)[1], outputs))
    return Quantized(codes.name, dtype, (experts, inputs, outputs), encoding, [module], transposed=True)


def require_words(codes: Tensor) -> None:
    if codes.dtype != "I32" or len(codes.shape) != 2 or 0 in codes.shape:
        raise Fault(f"{codes.name} is {codes.dtype} {list(codes.shape)}, not a matrix of 32-bit words")


def _require(tensor: Tensor | None, dtypes: Collection[str], shape: tuple[int, ...]) -> None:
    if tensor and (tensor.dtype not in dtypes or tensor.shape != shape):
        needed = f"{' or '.join(dtypes)} {list(shape)}"
        raise Fault(f"{tensor.name} is {tensor.dtype} {list(tensor.shape)}, but its codes need {needed}")
