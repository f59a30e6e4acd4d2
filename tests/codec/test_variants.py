"""Which calls need new machine code. Nothing is compiled here."""

from itertools import product

import pytest
import torch
from torch import nn

import fastkern
from fastkern.codec import fwht
from fastkern.codec.ops import MAX_TOKENS
from tests.codec.support import random_layer
from tests.machine_code import GPUS, variants

every_arch = pytest.mark.parametrize("gpu", GPUS.values(), ids=lambda gpu: f"sm_{gpu.arch}")


@every_arch
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_nothing_compiles_after_warmup(gpu, autocast):
    dtype = torch.float32 if autocast else torch.float16
    model = nn.Sequential(random_layer(70, 128, "cpu", dtype), random_layer(8, 70, "cpu", dtype, 3))
    with variants(gpu) as seen, torch.autocast("cpu", enabled=autocast):
        fastkern.warmup(model, batch=range(1, 6), length=range(1, 101))
        warmed = set(seen)
        seen.clear()
        for layer, batch, length in product(model, (1, 2, 5), (1, 2, 3, 9, 19, 40, 97, 100)):
            x = torch.zeros(batch, length, layer.in_features, dtype=dtype)
            for view in (x, x[:, -1], x[:, 1:], x.transpose(0, 1), x[0, 0]):
                layer(view)
    assert seen == warmed


def test_warmup_leaves_the_layer_and_the_seed_and_skips_what_cannot_come():
    layer, calls = random_layer(8, 64, "cpu"), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    state, seed = {k: v.clone() for k, v in layer.state_dict().items()}, torch.get_rng_state()
    with variants() as seen:
        layer.warmup([1, 2], [MAX_TOKENS // 2])
        few = len(seen)
        layer.warmup([1, 2], [MAX_TOKENS // 2 + 1])
    assert (len(seen), calls) == (few + 1, [])
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), seed)


def test_a_sliced_input_compiles_only_its_rotation():
    layer, x = random_layer(8, 64, "cpu"), torch.zeros(3, 4, 64).half()
    with variants() as seen:
        layer(x)
        contiguous = len(seen)
        layer(x[:, 1:])
    assert len(seen) == contiguous + 1


@every_arch
def test_no_row_count_compiles_fwht_again(gpu):
    with variants(gpu) as seen:
        fastkern.warmup(fwht, dtype=torch.float16, device="cpu", width=1024)
        warmed = set(seen)
        seen.clear()
        for shape in [(), (1,), (3, 5), (2000,)]:
            fwht(torch.zeros(*shape, 1024).half())
    assert seen == warmed
