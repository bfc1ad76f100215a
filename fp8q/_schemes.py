"""Quantization schemes. A scheme is one row of data that the planner, the formats and the kernels all read."""

from typing import NamedTuple

from fp8q._dtypes import E2M1, E4M3, E8M0, F32, INT4, INT8, DType
from fp8q._errors import UsageError

WHOLE = 0  # as a side of a block: the matrix's whole side


class SearchRange(NamedTuple):
    """The scales that a search tries: the absmax scale's fp32 bits plus `step * stride`, for each step in the range."""

    first: int
    last: int  # inclusive
    steps_per_octave: int

    @property
    def stride(self) -> int:
        return 2**23 // self.steps_per_octave

    @property
    def size(self) -> int:
        return self.last - self.first + 1


NO_SEARCH = SearchRange(0, 0, 1)
# A float type's values repeat in every octave, so scales from one octave give every distinct rounding.
_OCTAVE = SearchRange(-1, 30, 32)
_CLIP = SearchRange(-24, 0, 128)
_CLIP_INT4 = SearchRange(-12, 3, 32)
_HALVE = SearchRange(-1, 0, 1)
_NEARBY_E4M3 = SearchRange(-2, 6, 8)
# Importance puts a block's error on a few of its values. Each further scale is another chance to hit those closely,
# so a weighted search still gains from a wider range where a plain one has levelled off.
_WEIGHTED = {
    _OCTAVE: SearchRange(-4, 123, 128),  # every bf16 scale in an octave
    _CLIP: SearchRange(-40, 23, 128),
    _CLIP_INT4: SearchRange(-22, 9, 32),
    _NEARBY_E4M3: SearchRange(-8, 11, 8),
}
# The GPTQ solver runs a power of two of candidates side by side, and 32 E4M3 scales did no better than 16.
_IN_FEEDBACK = {_HALVE: SearchRange(-2, 0, 1), _NEARBY_E4M3: SearchRange(-6, 9, 8)}


class Scheme(NamedTuple):
    name: str
    codes: DType
    block: tuple[int, int]  # the rows and columns that share one scale
    scales: DType
    search_range: SearchRange = NO_SEARCH
    swizzled: bool = False  # scales are stored in 128×4 tiles
    transposed: bool = False  # the scheme applies to, and stores, the weight's transpose
    narrow_scales: bool = False  # its float scales are stored in the model's dtype
    static_inputs: bool = False  # inputs are rounded as the weights are, under a scale that calibration measures

    @property
    def weighted_search_range(self) -> SearchRange:
        """The range of a search weighted by the importance of the input columns. A transposed scheme ignores that."""
        return self.search_range if self.transposed else _WEIGHTED.get(self.search_range, self.search_range)

    @property
    def feedback_search_range(self) -> SearchRange:
        """The scales that the GPTQ solver tries."""
        return _IN_FEEDBACK.get(self.search_range, self.weighted_search_range)

    @property
    def has_global_scale(self) -> bool:
        """Whether each tensor also has one fp32 scale, because E4M3 scales alone have too little range."""
        return self.scales == E4M3

    @property
    def needs_amax(self) -> bool:
        """Whether the largest magnitude in the whole fused set must be known before any code is made."""
        return self.block == (WHOLE, WHOLE) or self.has_global_scale

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales for a matrix as it is stored, before any swizzle."""
        block_rows, block_cols = self.block
        return (-(-rows // block_rows) if block_rows else 1), (-(-columns // block_cols) if block_cols else 1)


FP8_ROW = Scheme("fp8-row", E4M3, (1, WHOLE), F32, _OCTAVE)
FP8_BLOCK = Scheme("fp8-block", E4M3, (128, 128), F32, _OCTAVE)
FP8_TENSOR = Scheme("fp8-tensor", E4M3, (WHOLE, WHOLE), F32)
FP8_GROUP = Scheme("fp8-group", E4M3, (1, 128), F32, _OCTAVE)
MXFP8 = Scheme("mxfp8", E4M3, (1, 32), E8M0, _HALVE)
MXFP8_SWIZZLED = Scheme("mxfp8-swizzled", E4M3, (1, 32), E8M0, _HALVE, swizzled=True)
INT8_ROW = Scheme("int8-row", INT8, (1, WHOLE), F32, _CLIP)
INT8_COL_T = Scheme("int8-col-t", INT8, (1, WHOLE), F32, _CLIP, transposed=True)
NVFP4 = Scheme("nvfp4", E2M1, (1, 16), E4M3, _NEARBY_E4M3)
MXFP4 = Scheme("mxfp4", E2M1, (1, 32), E8M0, _HALVE)
INT4_GROUP = Scheme("int4", INT4, (1, 128), F32, _CLIP_INT4, narrow_scales=True)
INT4_GROUP_SIZES = (128, 64, 32)  # those that serving engines have kernels for

_FLOAT8 = (FP8_ROW, FP8_BLOCK, FP8_TENSOR, FP8_GROUP, MXFP8, MXFP8_SWIZZLED)
SCHEMES = {scheme.name: scheme for scheme in (*_FLOAT8, INT8_ROW, INT8_COL_T, NVFP4, MXFP4, INT4_GROUP)}
NVFP4_W4A4 = NVFP4._replace(name="nvfp4-w4a4", static_inputs=True)
FP8_STATIC = FP8_TENSOR._replace(name="fp8-static", static_inputs=True)
# Each of these stores its weights as one of SCHEMES does, and adds a scale for every linear's input.
STATIC_SCHEMES = {scheme.name: scheme for scheme in (NVFP4_W4A4, FP8_STATIC)}
ALL_SCHEMES = SCHEMES | STATIC_SCHEMES
GROUPED = (FP8_GROUP.name, INT4_GROUP.name)  # the schemes whose group size can be chosen


def with_static_inputs(scheme: Scheme) -> Scheme:
    """The scheme that has the same weights and stored input scales. If there is none, the scheme itself."""
    same_weights = (
        each for each in STATIC_SCHEMES.values() if each._replace(name=scheme.name, static_inputs=False) == scheme
    )
    return next(same_weights, scheme)


def canonical(name: str) -> str:
    """A scheme's or format's name as people type it (`FP8_BLOCK`), in fp8q's spelling."""
    return name.strip().lower().replace("_", "-")


def find_scheme(name: str, group_size: int | None = None) -> Scheme:
    scheme = ALL_SCHEMES.get(canonical(name))
    if scheme is None:
        raise UsageError(f"There is no scheme {name!r}. Choose one of: {', '.join(ALL_SCHEMES)}.")
    if group_size and scheme.name in GROUPED:
        return scheme._replace(block=(1, group_size))
    return scheme
