"""The names that other tools give to fp8q's schemes."""

from collections.abc import Iterable

from fp8q._schemes import (
    FP8_ROW,
    FP8_STATIC,
    INT4_GROUP,
    INT8_ROW,
    MXFP4,
    NVFP4,
    NVFP4_W4A4,
    Scheme,
    canonical,
    find_scheme,
)

ALIASES = {
    "fp8": FP8_ROW,
    "fp8-dynamic": FP8_ROW,
    "w8a8": INT8_ROW,
    "w4a16": INT4_GROUP,
    "nvfp4a16": NVFP4,
    "mxfp4a16": MXFP4,
}

# In capitals these are presets of llm-compressor and ModelOpt, which store a scale for each linear's input.
_MEANT_ELSEWHERE = {"NVFP4": NVFP4_W4A4, "FP8": FP8_STATIC}


def scheme_by_name(name: str, group_size: int | None = None) -> Scheme:
    """The scheme that a user means by this name, which may be an alias."""
    alias = ALIASES.get(canonical(name))
    return find_scheme(alias.name if alias else name, group_size)


def about_names(names: Iterable[str]) -> tuple[str, ...]:
    """A notice for each of these names that means another scheme in other tools."""
    typed = {name.strip() for name in names}
    return tuple(
        f"{name} is read as {scheme_by_name(name).name}. llm-compressor and ModelOpt mean {other.name} by that name, "
        f"which also stores a scale for the activations. For that scheme, write {other.name}."
        for name, other in _MEANT_ELSEWHERE.items()
        if name in typed
    )
