"""Runs a plan's launches on CPU tensors in Triton's interpreter.

The shims supply what the interpreter lacks, and hold every load and store against the addresses
of the call's own elements.
"""

import ctypes
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from fastkern.runtime.plan import SCRATCH_SLOT, Gpu, Operand, Pointer, Wide, as_operands
from tests import emulator

# The interpreter has no sm_90 instructions, and is quickest with the large blocks of a small GPU.
SMALL_GPU = Gpu(arch=80, multiprocessors=1, l2_bytes=2**17, shared_bytes=99 * 1024)

_builder = interpreter.interpreter_builder
_LIBRARY = ("exp", "erf", "log1p", "tanh")
_Handle = interpreter.TensorHandle


def _addresses(tensor):
    found = np.array([tensor.data_ptr()], dtype=np.uint64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        steps = np.arange(size, dtype=np.uint64) * np.uint64(stride * tensor.itemsize)
        found = (found[:, None] + steps).ravel()
    return np.unique(found)


def _check(pointers, mask, allowed, action):
    touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    nearest = allowed[np.searchsorted(allowed, touched).clip(max=len(allowed) - 1)]
    assert (nearest == touched).all(), f"{action} outside the call's tensors"


def _guarded(method, mask_position, allowed, action):
    def call(*arguments):
        _check(arguments[0], arguments[mask_position], allowed, action)
        return method(*arguments)

    return call


def _library_function(function):
    def call(x):
        data = function(torch.from_numpy(x.handle.data.astype(np.float64))).float().numpy()
        return tl.tensor(_Handle(data, tl.float32), x.type)

    return call


def _inline_assembly(readable):
    def call(text, constraints, arguments, dtype, is_pure, pack):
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


def _cast_with_bf16(original):
    def cast(source, target):
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.tensor(source.data).bfloat16()
            return _Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return _Handle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return original(source, target)

    return cast


def _dot_with_bf16(original, cast):
    def dot(a, b, *others):
        widened = (cast(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
        return original(*widened, *others)

    return dot


def _checked_hint(x, run):
    """`multiple_of` and `max_contiguous`, which the kernels give together, must be true."""
    runs = x.handle.data.reshape(-1, int(run))
    assert (runs[:, 0] % int(run) == 0).all(), "a run is not aligned"
    assert (np.diff(runs) == 1).all(), "a run is not contiguous"
    return x


def _call_interpreted(function, *arguments, **keywords):
    # The interpreter replaces this at each launch, so it is set again at each call.
    tl.multiple_of = _checked_hint
    return interpreter.InterpretedFunction(function.fn).rewrite()(*arguments, **keywords)


def _argument(value, slots):
    if isinstance(value, Wide):
        return tl.tensor(_Handle(np.array([value], dtype=np.int64), tl.int64), tl.int64)
    if isinstance(value, float):
        return tl.tensor(_Handle(np.array([value], dtype=np.float32), tl.float32), tl.float32)
    if not isinstance(value, Pointer):
        return tuple(_argument(v, slots) for v in value) if isinstance(value, tuple) else value
    address = slots[value.slot].data_ptr() + value.byte_offset
    assert address % value.alignment == 0, "the plan promises an alignment that does not hold"
    element = (ctypes.c_char * value.dtype.itemsize).from_address(address)
    dtype = torch.uint8 if value.dtype.itemsize == 1 else value.dtype
    return torch.frombuffer(element, dtype=dtype)


def _interpret(launch, slots, written):
    def addresses(chosen):
        tensors = [t for slot, t in slots.items() if chosen(slot) and torch.is_tensor(t)]
        return np.unique(np.concatenate([_addresses(tensor) for tensor in tensors]))

    readable, writable = (
        addresses(bool),
        addresses(lambda slot: slot in (0, SCRATCH_SLOT, *written)),
    )
    load, store = _builder.create_masked_load, _builder.create_masked_store
    cast = _cast_with_bf16(_builder.cast_impl)
    shims = [
        (JITFunction, "__call__", _call_interpreted),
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
        arguments = {name: _argument(value, slots) for name, value in launch.arguments.items()}
        kernel = interpreter.InterpretedFunction(launch.kernel.fn)
        kernel[launch.grid](**arguments, **launch.constants)


def run(plan_function, out, *inputs, gpu=SMALL_GPU, written=()):
    """Plans the call, runs it and returns `out`. CUDA C++ kernels go to the emulator."""
    plan = plan_function(gpu, Operand.of(0, out), *as_operands(inputs))
    slots = dict(enumerate((out, *inputs)))
    if plan.scratch_bytes:
        slots[SCRATCH_SLOT] = torch.full((plan.scratch_bytes,), 0xFF, dtype=torch.uint8)
    for position, launch in enumerate(plan.launches):
        if launch.is_cuda_cpp:
            emulator.launch(launch, gpu.arch, slots, position > 0, also_written=written)
        else:
            _interpret(launch, slots, written)
    return out
