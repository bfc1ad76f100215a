"""Runs the real GPU kernels on host memory, in Triton's interpreter."""

import contextlib
import ctypes
import functools
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from fp8q._kernels.cuda.compiler import find_kernel
from fp8q._kernels.cuda.launch import ALIGNMENT, UNALIGNED_POINTERS
from fp8q._kernels.cuda.programs import codec, columns, scales

# This arch takes the bit-level encoder. The interpreter's own FP8 cast is wrong for one value in thirty.
ARCH = 80


@functools.cache
def rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def convert_bfloat16(array, source, target, rounding):
    """The interpreter's own conversion truncates, and mangles subnormals."""
    if source == tl.bfloat16:
        return array.astype(np.uint32) << 16
    return torch.from_numpy(array.copy()).bfloat16().view(torch.uint16).numpy()


def reduce(self, tensors, general=interpreter.ReduceOps.apply_impl):
    """The interpreter would call `larger` once for each element."""
    return self.min_max(tensors[0], np.max) if self.combine_fn is codec.larger else general(self, tensors)


@contextlib.contextmanager
def interpreting():
    """TRITON_INTERPRET=1 for the length of a block, so that the same process can also compile."""
    with (
        mock.patch.object(JITFunction, "__call__", lambda self, *args, **kwargs: rewritten(self.fn)(*args, **kwargs)),
        mock.patch.object(interpreter, "_convert_float", convert_bfloat16),
        mock.patch.object(interpreter.ReduceOps, "apply_impl", reduce),
        mock.patch.object(scales, "_E4M3", scales._E4M3.value.fields),
        mock.patch.object(columns, "_MOST_POLLS", 2),  # programs run one at a time here, so waiting is of no use
        np.errstate(all="ignore"),
        contextlib.ExitStack() as stack,
    ):
        for function in (codec.larger, tl.standard.zeros):  # one that sees `tl`, and one that sees `tl.core`
            stack.callback(interpreter._patch_lang(function.fn).restore)
        # A loop's bound is a one-element array, which NumPy no longer converts.
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", lambda self: self.handle.data.item()))
        yield


def scalar(value, kind, dtype):
    kind = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], dtype), kind), kind)


def number(value, kind):
    return scalar(value, "fp32", np.float32) if kind is float else scalar(value, "i64", np.int64)


def interpret(launch, pointers):
    variant = launch.variant
    kernel = find_kernel(variant)
    for name, address in zip(kernel.arg_names, pointers, strict=False):
        assert not variant.aligned or name in UNALIGNED_POINTERS or address % ALIGNMENT == 0
    arguments = [scalar(address, f"*{to}", np.uint64) for address, to in zip(pointers, variant.pointers, strict=True)]
    arguments += [type(group)(*map(number, group, type(group).__annotations__.values())) for group in launch.scalars]
    with interpreting():
        interpreter.interpreter_builder.set_grid_dim(launch.programs, 1, 1)
        for program in range(launch.programs):
            interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
            kernel(*arguments, variant.spec._replace(arch=ARCH))


class InterpretedStream:
    """Stands in for a GPU's stream."""

    def __init__(self, index):
        pass

    def pinned(self, size):
        return np.empty(size, np.uint8)

    @contextlib.contextmanager
    def borrow(self, size):
        memory = torch.full((size + 4096,), 0xA5, dtype=torch.uint8)
        yield memory.data_ptr()
        assert (memory[size:] == 0xA5).all()

    def upload(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def launch(self, launch, pointers):
        interpret(launch, pointers)

    def download(self, address, array):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)
