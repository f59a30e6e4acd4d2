"""Each way to compute an op: the reference, the kernel interpreted, the kernel on a GPU."""

from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fastkern.runtime.op import Op

BACKENDS = ["portable", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def _interpret(op, out, *inputs, **options):
    interpreter = pytest.importorskip("tests.interpreter")
    if out is None:
        shape, dtype, _ = op.check(*inputs)
        out = torch.full(shape, torch.nan).to(dtype)
    options["written"] = [i for i, name in enumerate(op.parameters, 1) if name in op.written]
    return interpreter.run(op.plan, out, *inputs, **options) if out.numel() else out


def make_backend(name, definitions, call, **options):
    if name != "interpreter":
        return SimpleNamespace(device="cuda" if name == "cuda" else "cpu", call=call)

    def interpret(op, *inputs, out=None):
        return _interpret(definitions[op], out, *inputs, **options)

    return SimpleNamespace(device="cpu", call=interpret)


@contextmanager
def ops_interpreted(module, enabled):
    """Makes the public functions run the kernels of the module's ops on CPU tensors."""
    with ExitStack() as stack:
        for op in vars(module).values():
            if enabled and isinstance(op, Op):
                for entry in ("eager", "execute"):
                    stack.enter_context(mock.patch.object(op, entry, partial(_interpret, op)))
        yield
