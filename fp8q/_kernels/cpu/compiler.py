"""Compiling a kernel with Numba, and taking its machine code."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from importlib import import_module
from typing import Any

import numba
from llvmlite import binding as llvm
from numba import types

from fp8q._kernels.cpu.machine_code import MachineCode
from fp8q._kernels.cpu.programs.jit import OPTIONS

NUMBA_VERSION = numba.__version__

_POINTER, _WORD = "ptr", "i64"
_C_FUNCTIONS = {"pread"}  # that kernels call


def compile_kernel(name: str, constants: tuple[Hashable, ...], examples: tuple[Any, ...]) -> MachineCode | None:
    """The kernel for the types of these arguments, or None if `machine_code.py` could not run what Numba made."""
    signature = tuple(map(numba.typeof, examples))
    dispatcher = numba.njit([signature], no_cpython_wrapper=True, **OPTIONS)(_source(name, constants))
    try:
        compiled = dispatcher.overloads[signature]
        symbol = compiled.fndesc.llvm_func_name
        _, _, (object_file, bitcode) = compiled.library.serialize_using_object_code()
        module = llvm.parse_bitcode(bitcode)
        usable = _follows_convention(module.get_function(symbol), compiled.signature) and _stands_alone(module)
    except Exception:  # these parts of Numba are private, and may change in any way
        return None
    return MachineCode(symbol, object_file) if usable else None


def plain_kernel(name: str, constants: tuple[Hashable, ...]) -> Callable[..., int]:
    """The kernel as Numba itself calls it."""
    return numba.njit(**OPTIONS)(_source(name, constants))


def _source(name: str, constants: tuple[Hashable, ...]) -> Callable[..., Any]:
    _survive_deleted_working_folder()
    module, factory = name.split(".")
    return getattr(import_module(f"fp8q._kernels.cpu.programs.{module}"), factory)(*constants)


def _follows_convention(function: llvm.ValueRef, signature: Any) -> bool:
    found = [_POINTER if argument.type.is_pointer else str(argument.type) for argument in function.arguments]
    expected = [_POINTER, _POINTER, *_parameters(signature.args)]
    return found == expected and signature.return_type in (types.none, types.int64)


def _parameters(kinds: Iterable[types.Type]) -> Iterator[str]:
    """The LLVM types of the words that `machine_code.py` passes for arguments of these types."""
    for kind in kinds:
        if isinstance(kind, types.Array):
            yield from (_POINTER, _POINTER, _WORD, _WORD, _POINTER, *[_WORD] * 2 * kind.ndim)
        elif isinstance(kind, types.BaseTuple):
            yield from _parameters(kind)
        else:
            yield _WORD


def _stands_alone(module: llvm.ModuleRef) -> bool:
    """Whether the code refers to nothing that is there only in a process that has imported Numba."""
    values = [*module.functions, *module.global_variables]
    outside = [value.name for value in values if value.is_declaration and not value.name.startswith("llvm.")]
    holds_addresses = any(value.name.startswith("numba.dynamic.globals") for value in values)
    return set(outside) <= _C_FUNCTIONS and not holds_addresses


def _survive_deleted_working_folder() -> None:
    """While it compiles, Numba makes source paths relative to the current folder, and fails if there is none."""
    try:
        os.getcwd()
    except FileNotFoundError:
        numba.core.ir.Loc._get_path = lambda location: location.filename
