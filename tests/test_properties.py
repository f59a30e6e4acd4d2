"""Every registered op's kernels on random shapes, strides, alignments and dtypes.

FASTKERN_EXAMPLES sets how many seeds each op gets. All but the first are slow.
"""

import os
import random
import re
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastkern
from fastkern.codec import experts
from fastkern.runtime import registry
from tests.backends import BACKENDS, interpreter, ops_interpreted
from tests.machine_code import A100

COUNT = int(os.environ.get("FASTKERN_EXAMPLES", "4"))
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, COUNT))]
every_entry = pytest.mark.parametrize("entry", registry.entries(), ids=lambda entry: entry.name)


class Draws(random.Random):
    def size(self, limit):
        """Small and round sizes are as likely as any others."""
        power = 1 << self.randrange(limit.bit_length())
        return self.choice([power, self.randint(1, power), self.randint(1, limit)])

    def sizes(self, entry):
        drawn = {}
        for name, default in entry.sizes.items():
            if isinstance(default, bool):
                drawn[name] = self.random() < 0.5
            elif isinstance(default, int):
                drawn[name] = self.size(entry.max_sizes.get(name, 2 * default))
        return drawn


class Scattered(registry.TensorFactory):
    """Makes the same values as its base, with random gaps, alignments and orders of axes."""

    def __init__(self, dtype, device, seed, draws):
        super().__init__(dtype, device, seed)
        self.draws = draws

    def place(self, tensor):
        draws, values = self.draws, super().place(tensor)
        order = list(range(values.ndim))
        if draws.random() < 0.3:
            draws.shuffle(order)
        strides, stride = [0] * values.ndim, draws.choice([1, 1, 1, 2])
        for axis in reversed(order):
            strides[axis], stride = stride, stride * values.shape[axis] + draws.choice([0, 0, 1, 8])
        start = draws.choice([0, 0, 1, 2, 4])
        buffer = values.new_zeros(start + stride)
        return buffer.as_strided(values.shape, strides, start).copy_(values)


def results(entry, make, sizes, with_gradient):
    """The outputs, and perhaps the gradient of the first input."""
    arguments = entry.arguments(make, **sizes)
    with torch.set_grad_enabled(with_gradient):
        if with_gradient:
            arguments[0].requires_grad_()
        found = [t for t in tree_leaves(entry.function(*arguments)) if torch.is_tensor(t)]
        if with_gradient:
            weights = make.normal(*found[0].shape).to(found[0].dtype)
            found += torch.autograd.grad(found[0], arguments[0], weights)
    return [tensor.detach().cpu() for tensor in found]


def has_backward_kernel(entry):
    return hasattr(torch.ops.fastkern, f"{entry.name.split('.')[1]}_backward_functional")


def assert_matches_the_portable_path(entry, found, wanted):
    for ours, exact in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (exact.shape, exact.dtype)
        rounding = torch.finfo(wanted[0].dtype).eps if exact.is_floating_point() else 0
        allowed = 0 if entry.exact or not rounding else max(rounding, 1e-5)
        error = (ours.double() - exact.double()).norm()
        assert error <= 2 * allowed * exact.double().norm()


def check_each_product_of_the_experts(entry, monkeypatch):
    """The allowance is one op's, and the gate between their two products multiplies errors."""
    kernel = experts.modules.GROUPED_LINEAR

    def checked(*arguments):
        on_cpu = (each.cpu() if torch.is_tensor(each) else each for each in arguments)
        wanted, found = experts.reference.grouped_linear(*on_cpu), kernel(*arguments)
        assert_matches_the_portable_path(entry, [found.cpu()], [wanted])
        return wanted.to(found.device)

    monkeypatch.setattr(experts.modules, "GROUPED_LINEAR", checked)


@pytest.mark.parametrize("seed", SEEDS)
@every_entry
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_kernel_matches_reference(backend, entry, seed, monkeypatch):
    draws, device = Draws(f"{entry.name} {seed}"), "cuda" if backend == "cuda" else "cpu"
    dtype, call = draws.choice(entry.dtypes), (draws.sizes(entry), has_backward_kernel(entry))
    wanted = results(entry, registry.TensorFactory(dtype, "cpu", seed), *call)
    check_each_product_of_the_experts(entry, monkeypatch)
    with ops_interpreted(backend == "interpreter"):
        found = results(entry, Scattered(dtype, device, seed, draws), *call)
    assert_matches_the_portable_path(entry, found, wanted)


@pytest.mark.parametrize("family", sorted({each.name.split(".")[0] for each in registry.entries()}))
def test_the_samples_simulate_every_kernel(family):
    folder, simulated = Path(fastkern.__file__).with_name(family), set()
    for entry in registry.entries():
        for sizes in ({}, *entry.other_sizes) if entry.name.startswith(f"{family}.") else ():
            call = sizes, has_backward_kernel(entry)
            wanted = results(entry, registry.TensorFactory(entry.dtypes[0], "cpu"), *call)
            # A weight on the grid takes other kernels without Hopper's instructions.
            for gpu in (None, A100) if sizes.get("on_grid") else (None,):
                with interpreter().every_op(gpu) as launched:
                    found = results(entry, registry.TensorFactory(entry.dtypes[0], "cpu"), *call)
                assert launched, entry.name
                assert_matches_the_portable_path(entry, found, wanted)
                simulated |= {launch.name for launch in launched}
    sources = "".join(path.read_text() for path in folder.rglob("*.py"))
    triton = re.findall(r"@triton.jit\ndef (\w+_kernel)\(", sources)
    # Only an integration calls these. tests/mamba3/test_block.py simulates them.
    public = set(triton) - {"add_norm_kernel", "gated_projection_kernel"}
    assert simulated == {*public, *(path.name for path in folder.rglob("*.cu"))}
