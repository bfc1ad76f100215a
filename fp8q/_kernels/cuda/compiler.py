"""Compiling a variant with Triton."""

import importlib
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fp8q._kernels.cuda.launch import ALIGNMENT, UNALIGNED_POINTERS, Variant, aligned_fields, field_types


@dataclass(frozen=True)
class _Record:
    """A NamedTuple that Triton passes around whole. Given the tuple itself, it would drop the names."""

    fields: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return constant(getattr(self.fields, name))


def constant(value: Any) -> tl.constexpr:
    return tl.constexpr(_Record(value) if hasattr(value, "_fields") else value)


def find_kernel(variant: Variant) -> Any:
    return getattr(importlib.import_module(f"fp8q._kernels.cuda.programs.{variant.kernel}"), variant.kernel)


def compile_variant(variant: Variant, arch: int) -> Any:
    """Triton's compiled kernel. This needs no GPU."""
    kernel = find_kernel(variant)
    types: list[Any] = [f"*{pointee}" for pointee in variant.pointers]
    names = kernel.arg_names[: len(types)]
    multiples: list[tuple[int, ...]] = [(place,) for place, name in enumerate(names) if name not in UNALIGNED_POINTERS]
    for group in variant.scalars:
        multiples += [(len(types), field) for field in aligned_fields(group)]
        types.append(group(*("fp32" if kind is float else "i64" for kind in field_types(group))))
    source = ASTSource(
        kernel,
        signature=dict(zip(kernel.arg_names, [*types, "constexpr"], strict=True)),
        constexprs={"spec": _Record(variant.spec._replace(arch=arch))},
        attrs={path: [["tt.divisibility", ALIGNMENT]] for path in multiples if variant.aligned},
    )
    tile = variant.spec.tile
    registers = tile.registers if arch >= 90 else None  # the code for older GPUs needs more, and would spill
    # A fused multiply-add rounds once where the CPU rounds twice.
    options = {"num_warps": tile.warps, "maxnreg": registers, "num_stages": 1, "enable_fp_fusion": False}
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
