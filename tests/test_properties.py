"""Every op's kernels on random shapes, strides, alignments and dtypes, against its reference.

FASTKERN_EXAMPLES sets how many seeds each op gets.
"""

import os
import random

import pytest
import torch

from fastkern import activation, codec, layout, pruning
from tests.backends import BACKENDS, ops_interpreted
from tests.codec.support import packed
from tests.layout import support as layout_support
from tests.mamba3.support import decoded, make

SEEDS = range(int(os.environ.get("FASTKERN_EXAMPLES", "4")))
FLOATS = [torch.float16, torch.bfloat16, torch.float32]


class Draws(random.Random):
    def size(self, most):
        """Small and round sizes are as likely as any others."""
        power = 1 << self.randrange(most.bit_length())
        return self.choice([power, self.randint(1, power), self.randint(1, most)])

    def scattered(self, values):
        """The same values, with random gaps, alignment and order of axes."""
        order = list(range(values.ndim))
        if self.random() < 0.3:
            self.shuffle(order)
        strides, step = [0] * values.ndim, self.choice([1, 1, 1, 2])
        for axis in reversed(order):
            strides[axis], step = step, step * values.shape[axis] + self.choice([0, 0, 1, 8])
        start = self.choice([0, 0, 1, 2, 4])
        return values.new_zeros(start + step).as_strided(values.shape, strides, start).copy_(values)


def normal(dtype):
    return lambda *shape: torch.randn(shape).to(dtype)


def gated(name):
    def draw(d, dtype):
        x = normal(dtype)(d.size(4), d.size(5), 2 * d.size(300))
        return getattr(activation, name), (x, torch.ones(1)) if "quant" in name else (x,)

    return draw


def moved(name):
    def draw(d, dtype):
        size = d.size(2), 4 * d.size(6), d.size(4), 2 * d.size(5), 2 * d.size(12)
        return getattr(layout, name), layout_support.arguments(name, size, normal(dtype))

    return draw


def linear(d, dtype):
    dtype, rows, columns = FLOATS[FLOATS.index(dtype) % 2], d.size(70), d.size(2500)
    weight = packed(rows, columns, d.randint(2, 4), "cpu")
    layer = codec.QuantizedLinear(weight, d.choice([None, torch.randn(rows)]), dtype)
    return lambda x: layer.to(x.device)(x), (normal(dtype)(d.size(3), d.size(40), columns),)


def rank(d, dtype):
    inner, batch = d.size(30), d.size(3)
    left, right = (torch.randint(-2, 3, (batch, d.size(50), inner)) for _ in range(2))
    return pruning.sketch_rank, ((left @ right.mT).to(dtype),)


def scores(d, dtype):
    batch, patches, width = d.size(3), d.size(30), d.size(400)
    tokens = (normal(dtype)(batch, count, width) for count in (patches, d.size(12)))
    return pruning.sparse_vision_attn, (*tokens, torch.randint(patches, (batch, d.size(12))))


def pruned(d, dtype):
    batch, tokens, texts = d.size(2), d.size(60), d.size(20)
    options = {f"{name}_fraction": d.random() for name in ("prune", "recycle", "center")}
    options["neighbors"] = d.size(8)
    attention, raters = torch.rand(batch, texts, tokens), torch.rand(batch, texts) < 0.6
    arguments = normal(dtype)(batch, tokens, d.size(50)), attention, raters
    return lambda *tensors: pruning.prune_visual_tokens(*tensors, **options), arguments


def packing(d, dtype):
    width = d.size(100)
    rows = [normal(dtype)(d.size(20) - 1, width) for _ in range(d.size(20))]
    return lambda *tensors: pruning.pack_varlen_batch(tensors), rows


def mixed(d, dtype):
    headdim, groups = d.size(128), d.size(2)
    config = {"d_model": headdim * groups, "expand": d.size(2), "headdim": headdim}
    config |= {"d_state": 2 + 2 * d.size(127), "ngroups": groups, "mimo_rank": d.size(5)}
    config |= {name: d.random() < 0.5 for name in ("is_mimo", "is_outproj_norm")}
    mixer = make(config | {"rope_fraction": d.choice([0.5, 1])}, "cpu", dtype)

    def call(*pieces):
        first, cache = mixer.to(pieces[0].device)(pieces[0])
        second, cache = mixer(pieces[1], cache)
        third, cache = decoded(mixer, pieces[2], cache)
        return torch.cat([first, second, third], 1), cache.ssm

    batch = d.size(2)
    return call, [normal(dtype)(batch, d.size(most), mixer.d_model) for most in (40, 20, 2)]


GATED = "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_quick", "silu_and_mul_quant"
OPS = {name: gated(name) for name in GATED} | {n: moved(n) for n in layout_support.DEFINITIONS}
OPS |= {
    "decode": lambda d, _: (codec.decode, packed(d.size(9), 2048, d.randint(2, 4), "cpu")[:3]),
    "fwht": lambda d, dtype: (
        codec.fwht,
        [normal(dtype)(d.size(3), d.size(4), 2 ** d.randint(0, 13))],
    ),
    "QuantizedLinear": linear,
    "sketch_rank": rank,
    "sparse_vision_attn": scores,
    "prune_visual_tokens": pruned,
    "pack_varlen_batch": packing,
    "Mamba3Mixer": mixed,
}


def results(function, arguments, prepare):
    found = function(*(prepare(value) if torch.is_tensor(value) else value for value in arguments))
    return [tensor.cpu() for tensor in (found if isinstance(found, tuple) else [found])]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("backend", BACKENDS[1:])
@torch.no_grad()
def test_kernel_matches_reference(backend, op, seed):
    torch.manual_seed(seed)
    draws, device = Draws(f"{op} {seed}"), "cuda" if backend == "cuda" else "cpu"
    dtype = draws.choice(FLOATS)
    function, arguments = OPS[op](draws, dtype)
    wanted = results(function, arguments, torch.clone)
    with ops_interpreted(backend == "interpreter"):
        found = results(function, arguments, lambda tensor: draws.scattered(tensor.to(device)))
    for ours, exact in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (exact.shape, exact.dtype)
        rounding = torch.finfo(wanted[0].dtype).eps if exact.is_floating_point() else 0
        allowed = 0 if op in layout_support.DEFINITIONS or not rounding else max(rounding, 1e-5)
        error = (ours.double() - exact.double()).norm()
        assert error <= 2 * allowed * exact.double().norm()
