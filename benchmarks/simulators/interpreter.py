"""Runs a plan's launches on CPU tensors in Triton's interpreter.

The shims supply what the interpreter lacks, and hold every load and store against the addresses
of the call's own elements.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from benchmarks.simulators import emulator, launches
from benchmarks.simulators.launches import H100, Call, Gpu, Launch, Plan

# The interpreter has no sm_90 instructions, and is quickest with the large blocks of a small GPU.
SMALL_GPU = Gpu(arch=80, multiprocessors=1, l2_bytes=2**17, shared_bytes=99 * 1024)

_builder = interpreter.interpreter_builder
_LIBRARY = ("exp", "erf", "log1p", "tanh")
_Handle = interpreter.TensorHandle
_Function = Callable[..., Any]


def _addresses(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    """Those of all their elements, sorted."""
    every = []
    for tensor in tensors:
        found = np.array([tensor.data_ptr()], dtype=np.uint64)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            offsets = np.arange(size, dtype=np.uint64) * np.uint64(stride * tensor.itemsize)
            found = (found[:, None] + offsets).ravel()
        every.append(found)
    # This kind of sort is quick on runs that are in order already.
    return np.sort(np.concatenate(every), kind="stable")


def _check(pointers: _Handle, mask: _Handle, allowed: np.ndarray, action: str) -> None:
    touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    nearest = allowed[np.searchsorted(allowed, touched).clip(max=len(allowed) - 1)]
    assert (nearest == touched).all(), f"{action} outside the call's tensors"


def _guarded(method: _Function, mask_position: int, allowed: np.ndarray, action: str) -> _Function:
    def call(*arguments: Any) -> Any:
        _check(arguments[0], arguments[mask_position], allowed, action)
        return method(*arguments)

    return call


def _library_function(function: _Function) -> _Function:
    def call(x: tl.tensor) -> tl.tensor:
        data = function(torch.from_numpy(x.handle.data.astype(np.float64))).float().numpy()
        return tl.tensor(_Handle(data, tl.float32), x.type)

    return call


def _inline_assembly(readable: np.ndarray) -> _Function:
    def call(
        text: str, constraints: str, arguments: Any, dtype: Any, is_pure: bool, pack: int
    ) -> Any:
        if "prefetch" in text:
            _check(arguments[0].handle, arguments[1].handle, readable, "a prefetch")
            return None
        if text[:3] in ("sin", "cos"):
            assert not (np.abs(arguments[0].handle.data) > 3.1416).any(), "an angle is too large"
            return _library_function(getattr(torch, text[:3]))(arguments[0])
        assert text.startswith("rcp.approx.ftz"), f"no shim for {text}"
        flushed = _library_function(lambda x: torch.where(x.abs() > 2.0**126, 0 * x.sign(), 1 / x))
        return flushed(arguments[0])

    return call


def _cast_with_bf16(original: _Function) -> _Function:
    def cast(source: _Handle, target: tl.dtype) -> _Handle:
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.tensor(source.data).bfloat16()
            return _Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return _Handle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return original(source, target)

    return cast


def _dot_with_bf16(original: _Function, cast: _Function) -> _Function:
    def dot(a: _Handle, b: _Handle, *others: Any) -> _Handle:
        widened = (cast(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
        return original(*widened, *others)

    return dot


def _checked_hint(x: tl.tensor, run: int) -> tl.tensor:
    """`multiple_of` and `max_contiguous`, which the kernels give together, must be true."""
    runs = x.handle.data.reshape(-1, int(run))
    assert (runs[:, 0] % int(run) == 0).all(), "a run is not aligned"
    assert (np.diff(runs) == 1).all(), "a run is not contiguous"
    return x


def _call_interpreted(function: JITFunction, *arguments: Any, **keywords: Any) -> Any:
    # The interpreter replaces this at each launch, so it is set again at each call.
    tl.multiple_of = _checked_hint
    return interpreter.InterpretedFunction(function.fn).rewrite()(*arguments, **keywords)


def _with_scalar_index(original: _Function) -> _Function:
    # Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 refuses.
    def patch(tensor: type, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patch


def _argument(value: Any) -> Any:
    if isinstance(value, np.int64 | np.float32):
        dtype = tl.int64 if isinstance(value, np.int64) else tl.float32
        return tl.tensor(_Handle(np.array([value]), dtype), dtype)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_argument, value))
    if not isinstance(value, dict):
        return value
    address, dtype = value["address"], value["dtype"]
    assert address % value["alignment"] == 0, "the plan promises an alignment that does not hold"
    element = (ctypes.c_char * dtype.itemsize).from_address(address)
    return torch.frombuffer(element, dtype=torch.uint8 if dtype.itemsize == 1 else dtype)


def _interpret(launch: Launch) -> None:
    readable, writable = _addresses(launch.readable), _addresses(launch.writable)
    load, store = _builder.create_masked_load, _builder.create_masked_store
    cast = _cast_with_bf16(_builder.cast_impl)
    shims = [
        (JITFunction, "__call__", _call_interpreted),
        (interpreter, "_patch_lang_tensor", _with_scalar_index(interpreter._patch_lang_tensor)),
        (tl, "multiple_of", tl.multiple_of),
        (tl, "inline_asm_elementwise", _inline_assembly(readable)),
        *((libdevice, name, _library_function(getattr(torch, name))) for name in _LIBRARY),
        (_builder, "cast_impl", cast),
        (_builder, "create_dot", _dot_with_bf16(_builder.create_dot, cast)),
        (_builder, "create_masked_load", _guarded(load, 1, readable, "a load")),
        (_builder, "create_masked_store", _guarded(store, 2, writable, "a store")),
    ]
    with ExitStack() as stack, np.errstate(all="ignore"):
        # Triton's own library functions reach the language by another name.
        stack.callback(interpreter._patch_lang(tl.min.fn).restore)
        for shim in shims:
            stack.enter_context(mock.patch.object(*shim))
        arguments = {name: _argument(value) for name, value in launch.arguments.items()}
        kernel = interpreter.InterpretedFunction(launch.kernel.fn)
        # It has none of the instructions that newer GPUs added.
        arch = {"ARCH": SMALL_GPU.arch} if "ARCH" in launch.constants else {}
        kernel[launch.grid](**arguments, **launch.constants | arch)


def _default_plan(call: Call) -> Plan:
    small = call.plan(SMALL_GPU)
    kinds = {launch.is_cuda_cpp for launch in small.launches}
    if len(kinds) == 2:
        return small
    large = call.plan(H100)
    return (
        large if any(launch.is_cuda_cpp for launch in large.launches) or kinds != {False} else small
    )


def _simulate(call: Call, gpu: Gpu | None, launched: list[Launch]) -> None:
    plan = _default_plan(call) if gpu is None else call.plan(gpu)
    for output in call.fresh:
        output.data.copy_(torch.tensor(torch.nan))
    plan.scratch.fill_(0xFF)
    for position, launch in enumerate(plan.launches):
        if launch.is_cuda_cpp:
            emulator.launch(launch, follows_own_launch=position > 0)
        else:
            _interpret(launch)
    launched += plan.launches


@contextmanager
def every_op(gpu: Gpu | None = None) -> Iterator[list[Launch]]:
    """Makes ops run their kernels on CPU tensors, and yields a list of the launches.

    CUDA C++ kernels go to the emulator, by default as planned for an H100. So do those that only
    an H100 takes.
    """
    launched: list[Launch] = []
    with launches.intercept(lambda call: _simulate(call, gpu, launched)):
        yield launched


def run(op: Any, out: torch.Tensor | None, *inputs: Any, gpu: Gpu | None = None) -> Any:
    """Simulates one call of an `Op`. Only a call with nothing to compute may launch nothing."""
    with every_op(gpu) as launched:
        result = op.execute(out, *inputs)
    first = result[0] if isinstance(result, tuple) else result
    assert launched or not first.numel(), f"{op.name} launched no kernel"
    return result
