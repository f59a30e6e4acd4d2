"""Each way to compute an op: the reference, the kernel interpreted, the kernel on a GPU."""

from contextlib import contextmanager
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


@contextmanager
def ops_interpreted(enabled):
    """If enabled, the block must launch a kernel, unless it raises."""
    if not enabled:
        yield
        return
    with interpreter().every_op() as launched:
        yield
    assert launched, "no kernel was launched"
