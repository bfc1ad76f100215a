"""The options that decide an output's bytes, checked and spelled one way."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fp8q._dtypes import F32, DType
from fp8q._engines import COMFYUI, ENGINES
from fp8q._errors import UsageError
from fp8q._formats.format import Format
from fp8q._formats.registry import find_format
from fp8q._kernels.config import KernelConfig
from fp8q._planning.aliases import about_names, scheme_by_name
from fp8q._schemes import (
    FP8_ROW,
    FP8_TENSOR,
    GROUPED,
    INT4_GROUP,
    INT4_GROUP_SIZES,
    NO_SEARCH,
    NVFP4,
    Scheme,
    canonical,
)
from fp8q._text import parse_size

SCALE_CHOICES = ("absmax", "pow2", "search")
MAX_GROUP_SIZE = 2**20

_CALIBRATION_OPTIONS = ("text", "max_tokens", "sequence_length", "kv_cache")
# The options that the release named by --like decides, with their flags.
_DECIDED_BY_LIKE = {
    "scheme": "-s",
    "group_size": "--group-size",
    "format": "--format",
    "skip": "--skip",
    "rules": "--rule",
    "kv_cache": "--kv-cache",
    "target_size": "--target-size",
}


@dataclass(frozen=True)
class Choices:
    scheme: Scheme
    format: Format | None  # None leaves it to the planner
    skip: tuple[str, ...]
    rules: tuple[tuple[str, Scheme], ...]
    scales: str
    weighted: bool  # an importance file weights the search
    engines: tuple[str, ...] = ()  # those that must load the output
    strict: bool = False
    calibration_given: bool = False  # by a flag
    calibrated: bool = False  # by a flag, or because a scheme has input scales
    kv_cache: bool = False  # the output has scales for an FP8 KV cache
    scheme_given: bool = True  # False where `scheme` is only the default
    notices: tuple[str, ...] = ()  # about how the options were read
    target_size: int | None = None  # in bytes
    widened: frozenset[str] = frozenset()  # the sets that get `wider`, to fill that size
    # Where only the format of a quantized source is to change: the scheme that each of its schemes becomes.
    kept_schemes: Mapping[Scheme, Scheme] = field(default_factory=dict)

    def kernel_config(self, scheme: Scheme, dtype: DType, held_as: DType, always_pow2: bool = False) -> KernelConfig:
        """How to round a weight of this dtype, where loaders hold its float scales as `held_as`."""
        has_float_scales = scheme.scales == F32
        search_range = scheme.weighted_search_range if self.weighted else scheme.search_range
        return KernelConfig(
            codes=scheme.codes,
            block=scheme.block,
            scales=scheme.scales,
            pow2=has_float_scales and (always_pow2 or self.scales == "pow2"),
            held_as=held_as if has_float_scales else F32,
            ceiling=min(held_as.ceiling, dtype.ceiling),
            search_range=search_range if self.scales == "search" else NO_SEARCH,
        )

    @property
    def wider(self) -> Scheme:
        """The FP8 scheme that --target-size mixes in."""
        return FP8_ROW if self.format is None or FP8_ROW.name in self.format.schemes else FP8_TENSOR

    @property
    def schemes(self) -> list[Scheme]:
        mixed_in = [self.wider] if self.target_size else []
        return list(dict.fromkeys([self.scheme, *(scheme for _, scheme in self.rules), *mixed_in]))

    def as_json(self) -> dict[str, Any]:
        return {
            "scheme": self.scheme.name,
            "group_size": next((scheme.block[1] for scheme in self.schemes if scheme.name in GROUPED), None),
            "skip": list(self.skip),
            "rules": [f"{glob}={scheme.name}" for glob, scheme in self.rules],
            "scales": self.scales,
            **({"engines": list(self.engines)} if self.engines else {}),
            **({"kv_cache": "fp8"} if self.kv_cache else {}),
            **({"target_size": self.target_size} if self.target_size else {}),
        }


def parse_choices(options: Mapping[str, Any]) -> Choices:
    _check_like(options)
    size = options.get("group_size")
    engines = tuple(dict.fromkeys(map(_find_engine, _several(options.get("engine") or ()))))
    format = _given_format(options.get("format") or "auto", engines)
    if size is not None and not 0 < size <= MAX_GROUP_SIZE:
        raise UsageError(f"--group-size must be a whole number from 1 to {MAX_GROUP_SIZE:,}, not {size}.")
    rules = options.get("rules") or ()
    pairs = list(rules.items() if isinstance(rules, Mapping) else map(_split_rule, _several(rules)))
    target_size = _target_size(options.get("target_size"), format)
    scheme_name = options.get("scheme") or (NVFP4.name if target_size else _default_scheme(format))
    scheme = scheme_by_name(scheme_name, size)
    ruled = tuple((glob, scheme_by_name(name, size)) for glob, name in pairs)
    static = [each.name for each in (scheme, *dict(ruled).values()) if each.static_inputs]
    calibration_given = _asks_for_calibration(options)
    calibrated = calibration_given or bool(static)
    choices = Choices(
        scheme=scheme,
        format=format,
        skip=tuple(_several(options.get("skip") or ())),
        rules=ruled,
        scales=canonical(options.get("scales") or ("search" if options.get("importance") or calibrated else "absmax")),
        weighted=bool(options.get("importance")),
        engines=engines,
        strict=bool(options.get("strict")),
        calibration_given=calibration_given,
        calibrated=calibrated,
        kv_cache=_wants_fp8_cache(options.get("kv_cache")),
        scheme_given=bool(options.get("scheme")),
        notices=about_names([scheme_name, *(name for _, name in pairs)]),
        target_size=target_size,
    )
    _check_combination(choices, size, static)
    return choices


def _check_like(options: Mapping[str, Any]) -> None:
    if options.get("like") is None:
        if options.get("allow_missing_mtp"):
            raise UsageError("--allow-missing-mtp applies only with --like. Leave it out.")
        return
    for name, flag in _DECIDED_BY_LIKE.items():
        if options.get(name) not in (None, "auto", [], {}):
            raise UsageError(
                f"--like takes the whole layout from the release, so it cannot go with {flag}. Leave one out."
            )


def _check_combination(choices: Choices, size: int | None, static: list[str]) -> None:
    """Refuse options that do not go together. `size` is --group-size, and `static` the schemes with input scales."""
    if choices.target_size and choices.scheme.codes.bits != 4:
        raise UsageError(
            f"--target-size starts from a 4-bit scheme and moves sets to FP8, but {choices.scheme.name} has 8 bits. "
            "Leave -s out, or use nvfp4, int4 or mxfp4."
        )
    if choices.scales not in SCALE_CHOICES:
        raise UsageError(f"--scales must be one of {', '.join(SCALE_CHOICES)}, not {choices.scales!r}.")
    if choices.calibrated and (choices.weighted or choices.scales != "search"):
        flag = "--importance" if choices.weighted else f"--scales {choices.scales}"
        implying = ["--kv-cache"] if choices.kv_cache else static
        who = f"{implying[0]} implies --calibrate, which" if implying else "--calibrate"
        raise UsageError(f"{who} measures the inputs and searches the scales itself. Leave {flag} out.")
    if choices.weighted and choices.scales != "search":
        raise UsageError(f"--importance weights the scale search, so it cannot go with --scales {choices.scales}.")
    if size is not None and all(scheme.name not in GROUPED for scheme in choices.schemes):
        raise UsageError(f"--group-size applies only to fp8-group and int4, not to {choices.scheme.name}. Add -s.")
    if size not in (None, *INT4_GROUP_SIZES) and any(scheme.name == INT4_GROUP.name for scheme in choices.schemes):
        raise UsageError(f"--group-size {size}: engines run int4 only in groups of 32, 64 or 128. Use one of those.")
    if choices.scales == "pow2" and any(scheme.has_global_scale for scheme in choices.schemes):
        raise UsageError("nvfp4 has no power-of-two form. Use -s mxfp4, or leave out --scales pow2.")


def _asks_for_calibration(options: Mapping[str, Any]) -> bool:
    return bool(options.get("calibrate")) or any(options.get(name) is not None for name in _CALIBRATION_OPTIONS)


def _wants_fp8_cache(name: str | None) -> bool:
    if name is not None and canonical(name) not in ("fp8", "fp8-e4m3"):
        raise UsageError(f"--kv-cache takes fp8, not {name!r}. Without the flag, the cache stays in 16 bits.")
    return name is not None


def _target_size(given: object, format: Format | None) -> int | None:
    if given is None:
        return None
    if not (size := parse_size(str(given))):
        raise UsageError(f"--target-size takes a size such as 137MB or 40GiB, not {given!r}.")
    if format and not format.mixes_schemes:
        raise UsageError(
            f"--target-size mixes two schemes, but the format {format.name} has one for a whole model. "
            "Leave --format out."
        )
    return size


def _find_engine(name: str) -> str:
    by_flag = {canonical(engine): engine for engine in ENGINES}
    if canonical(name) not in by_flag:
        raise UsageError(f"There is no engine {name!r}. Choose from: {', '.join(by_flag)}.")
    return by_flag[canonical(name)]


def _given_format(name: str, engines: tuple[str, ...]) -> Format | None:
    if canonical(name) != "auto":
        return find_format(name)
    return find_format("comfyui") if COMFYUI in engines else None


def _default_scheme(format: Format | None) -> str:
    return format.schemes[0] if format else FP8_ROW.name


def _several(value: str | Iterable[str]) -> Iterable[str]:
    return [value] if isinstance(value, str) else value


def _split_rule(rule: str) -> tuple[str, str]:
    glob, _, scheme = rule.rpartition("=")
    if not glob:
        raise UsageError(f"--rule takes GLOB=SCHEME, such as '*.down_proj=int8-row', not {rule!r}.")
    return glob, scheme
