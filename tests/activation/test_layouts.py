import random

import pytest
import torch

from fastkern.activation.planning import tiles
from fastkern.runtime import indexing
from tests.activation.support import (
    FP8,
    QUANT,
    VIEWS,
    assert_right,
    blank_out,
    call,
    every_dtype,
    every_op,
    inputs_of,
    maker,
    random_view,
    same_bits,
)


@every_op
@every_dtype
@pytest.mark.parametrize(
    "shapes",
    [
        pytest.param([(2,), (2, 3, 20), (1, 1, 1, 48)], id="one block"),
        pytest.param([(7, 2), (3, 6), (3, 6840), (130, 256)], id="more", marks=pytest.mark.slow),
    ],
)
def test_shapes(backend, op, dtype, shapes):
    for shape in shapes:
        inputs = inputs_of(op, maker(dtype, backend.device)(*shape))
        assert_right(op, backend.call(op, *inputs), inputs)


def test_a_scalar_needs_no_gate(backend):
    x = torch.tensor(0.5, device=backend.device)
    assert_right("gelu_quick", backend.call("gelu_quick", x), (x,))


@pytest.mark.parametrize("op", ["silu_and_mul", "gelu_quick", QUANT, "swigluoai_and_mul"])
@pytest.mark.parametrize("view", VIEWS)
def test_strided_input(backend, op, view):
    inputs = inputs_of(op, VIEWS[view](maker(torch.float16, backend.device)))
    result = backend.call(op, *inputs)
    assert result.is_contiguous()
    assert_right(op, result, inputs)


@pytest.mark.parametrize("op", ["silu_and_mul", QUANT])
@pytest.mark.parametrize("view", [name for name in VIEWS if "broadcast" not in name])
def test_strided_out_leaves_its_surroundings_alone(backend, op, view):
    dtype = FP8 if op == QUANT else torch.float16
    out = VIEWS[view](lambda *shape: torch.full(shape, 7.0, device=backend.device).to(dtype))
    inputs = inputs_of(op, maker(torch.float16, backend.device)(*out.shape[:-1], 128))
    assert backend.call(op, *inputs, out=out) is out
    assert_right(op, out, inputs)
    out.copy_(torch.full(out.shape, 7.0))
    assert (out._base.float() == 7).all()


@pytest.mark.parametrize("op", ["silu_and_mul", "swigluoai_and_mul"])
def test_random_views(backend, op):
    chance = random.Random(0)
    for _ in range(40 if op == "silu_and_mul" else 15):
        leading = [chance.randint(1, 4) for _ in range(chance.randint(0, 3))]
        width = chance.choice([1, 3, 8, 20, 64])
        x, out = (random_view(chance, [*leading, n * width], backend.device) for n in (2, 1))
        inputs = inputs_of(op, x)
        assert_right(op, backend.call(op, *inputs, out=out), inputs)


def test_out_may_interleave_with_x(backend):
    buffer = maker(torch.float16, backend.device)(6, 96)
    x, out = buffer[:, :64], buffer[:, 64:]
    before = x.clone()
    backend.call("silu_and_mul", x, out=out)
    assert same_bits(x, before)
    assert_right("silu_and_mul", out, (x,))


@pytest.mark.parametrize("op", ["silu_and_mul", "swigluoai_and_mul"])
@pytest.mark.parametrize("shape", [(11, 3, 80), (1, 6000), (3, 1022)])
def test_a_space_cut_into_several_launches(backend, monkeypatch, op, shape):
    monkeypatch.setattr(indexing, "INDEX_LIMIT", 512)
    inputs = inputs_of(op, maker(torch.float16, backend.device)(*shape))
    assert_right(op, backend.call(op, *inputs), inputs)


@every_op
@pytest.mark.parametrize("shape", [(0, 16), (3, 0), (2, 0, 16), (0,)])
def test_empty(device, op, shape):
    inputs = inputs_of(op, torch.empty(shape, device=device))
    out = blank_out(op, inputs[0])
    for _ in range(2):
        result = call(op, *inputs)
        assert (result.shape, result.dtype, result.device) == (out.shape, out.dtype, out.device)
        assert call(op, *inputs, out=out) is out


@pytest.mark.slow
@every_op
@every_dtype
def test_every_tile(backend, monkeypatch, op, dtype):
    for extra_rows, tile in enumerate(tiles.TILES):
        # Each tile gets a shape that no earlier call has planned.
        monkeypatch.setattr(tiles, "choose_tile", lambda *_, tile=tile: tile)
        inputs = inputs_of(op, maker(dtype, backend.device)(3 + extra_rows, 2 * 1048))
        assert_right(op, backend.call(op, *inputs, out=blank_out(op, inputs[0])), inputs)


@pytest.mark.gpu
@every_op
def test_a_grid_of_many_waves(op):
    inputs = inputs_of(op, maker(torch.bfloat16, "cuda")(2501, 2 * 4104))
    assert_right(op, call(op, *inputs, out=blank_out(op, inputs[0])), inputs)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("silu_and_mul", (2**19 + 3, 8192)),
        ("silu_and_mul", (2**32 + 2002,)),
        ("gelu_quick", (2**31 + 1024,)),
        (QUANT, (2**18 + 1, 2 * 8196)),
    ],
)
def test_more_than_2_to_the_31_elements(op, shape):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of GPU memory")
    inputs = inputs_of(op, torch.randn(shape, dtype=torch.bfloat16, device="cuda"))
    result = call(op, *inputs)
    assert result.numel() > 2**31
    halves = inputs[0].unflatten(-1, (1 if op == "gelu_quick" else 2, -1))
    axis = 0 if len(shape) > 1 else -1
    for part, found in zip(halves.chunk(64, axis), result.chunk(64, axis), strict=True):
        piece = (part.flatten(-2), *inputs[1:])
        assert same_bits(found, call(op, *piece))
    assert_right(op, found, piece)


@pytest.mark.gpu
def test_few_rows_far_apart():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB of GPU memory")
    x = torch.empty_strided((3, 64), (2**31 + 8, 1), dtype=torch.float16, device="cuda")
    x.copy_(torch.randn(3, 64))
    assert_right("silu_and_mul", call("silu_and_mul", x), (x,))
