"""Each way to compute an op: the reference, the kernel interpreted, the kernel on a GPU."""

from types import SimpleNamespace

import pytest
import torch

BACKENDS = ["portable", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_backend(name, definitions, call, **options):
    if name != "interpreter":
        return SimpleNamespace(device="cuda" if name == "cuda" else "cpu", call=call)
    interpreter = pytest.importorskip("tests.interpreter")

    def interpret(op, *inputs, out=None):
        if out is None:
            shape, dtype, _ = definitions[op].check(*inputs)
            out = torch.full(shape, torch.nan).to(dtype)
        return interpreter.run(definitions[op].plan, out, *inputs, **options)

    return SimpleNamespace(device="cpu", call=interpret)
