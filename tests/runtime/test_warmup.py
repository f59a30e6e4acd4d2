import itertools

import pytest
import torch

import fastkern
from fastkern.runtime import registry
from tests.machine_code import variants

FUNCTIONS = [
    entry
    for entry in registry.entries()
    if getattr(getattr(fastkern, entry.name.split(".")[0]), entry.name.split(".")[1], None)
    is entry.function
]


@pytest.mark.parametrize("entry", FUNCTIONS, ids=lambda entry: entry.name)
def test_no_call_within_the_sizes_compiles_afterwards(entry):
    name = next(name for name, default in entry.sizes.items() if type(default) is int)
    dtype, state = entry.dtypes[0], torch.get_rng_state()
    with variants() as warmed:
        fastkern.warmup(entry.function, dtype=dtype, device="cpu", **{name: range(1, 5)})
    assert torch.equal(state, torch.get_rng_state())
    with variants() as needed:
        for size in range(1, 5):
            entry.function(*entry.arguments(registry.TensorFactory(dtype, "cpu"), **{name: size}))
    assert needed
    assert needed <= warmed


def test_any_other_function_gets_every_combination():
    calls = []
    fastkern.warmup(lambda **sizes: calls.append(sizes), rows=range(1, 3), causal=True)
    assert calls == [{"rows": 1, "causal": True}, {"rows": 2, "causal": True}]


SILU = fastkern.activation.silu_and_mul


@pytest.mark.parametrize(
    ("target", "sizes", "error", "message"),
    [
        ("model", {}, TypeError, "target must be a model or a function, got str"),
        (SILU, {"tokens": 4}, TypeError, "are rows, width.*got tokens"),
        (SILU, {"rows": 0}, ValueError, "rows must be at least 1, got 0"),
        (SILU, {"rows": "4"}, TypeError, "rows must be a number or an iterable"),
        (SILU, {"rows": []}, ValueError, "rows must have 1 to 131072 values, got none"),
        (SILU, {"rows": itertools.count(1)}, ValueError, "131072 values, got more"),
        (print, {"a": range(1000), "b": range(1000)}, ValueError, "combinations, got 1000000"),
        (torch.nn.ReLU(), {}, ValueError, "must hold a fastkern layer, got ReLU"),
        (torch.nn.ReLU(), {"rows": 1}, TypeError, "are batch, length, got rows"),
    ],
)
def test_bad_input(target, sizes, error, message):
    with pytest.raises(error, match=message):
        fastkern.warmup(target, **sizes)
