"""Each way to compute an op: the reference, the kernel interpreted, the kernel on a GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

BACKENDS = ["portable", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def interpreter():
    pytest.importorskip("triton")
    from benchmarks.simulators import interpreter

    return interpreter


def make_backend(name, definitions, call):
    if name != "interpreter":
        return SimpleNamespace(device="cuda" if name == "cuda" else "cpu", call=call)

    def interpret(op, *inputs, out=None):
        return interpreter().run(definitions[op], out, *inputs)

    return SimpleNamespace(device="cpu", call=interpret)


def ops_interpreted(enabled):
    return interpreter().every_op() if enabled else nullcontext()
