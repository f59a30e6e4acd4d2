"""Which weights lie on the byte grid, and how a layer follows that."""

import pickle

import pytest
import torch

from benchmarks.cases import codec_truth
from benchmarks.simulators.machine_code import only_planning
from fastkern import codec
from fastkern.codec import QuantizedLinear, grid
from fastkern.codec.planning.limits import MAX_GRID_TOKENS
from tests.codec.support import assert_product, packed_on_grid, random_layer
from tests.machine_code import GPUS, variants

ONES = torch.ones(3, 1, dtype=torch.float16)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_default_codebooks_are_on_the_grid(bits):
    assert grid.is_on_grid(codec.default_codebooks(bits), ONES)


def test_trained_codebooks_are_on_the_grid():
    assert grid.is_on_grid(codec.train_codebooks(2, rounds=0, samples=512, progress=False), ONES)


def test_any_sum_on_the_grid_fits_a_byte():
    assert grid.round_to_grid(torch.full((4, 256, 8), 9.0)).sum(0).max() == 127 * grid.STEP


@pytest.mark.parametrize("value", [1 / 32, 20 / 16, -20 / 16, torch.inf, torch.nan])
def test_one_entry_takes_a_weight_off_the_grid(value):
    codebooks = codec.default_codebooks(4)
    codebooks[3, 255, 7] = value
    assert not grid.is_on_grid(codebooks, ONES)


def test_one_scale_takes_a_weight_off_the_grid():
    assert not grid.is_on_grid(codec.default_codebooks(4), torch.cat([ONES, -ONES[:1]]))


def grid_layer(rows=24, columns=64, device="cpu"):
    weight = packed_on_grid(rows, columns, 2, device)
    return QuantizedLinear(weight, torch.randn(rows), torch.float16)


@pytest.mark.parametrize("on_grid", [False, True])
def test_the_weight_chooses_the_kernel(on_grid):
    layer = grid_layer() if on_grid else random_layer(24, 64, "cpu")
    with only_planning() as planned:
        layer(torch.zeros(2, 64).half())
    names = {launch.name for launch in planned}
    assert ("warpgroup_product.cu" in names, "gather_product.cu" in names) == (on_grid, not on_grid)


def test_an_encoded_layer_is_on_the_grid_and_stays_there_when_written():
    layer = QuantizedLinear.from_linear(torch.nn.Linear(576, 16), 2)
    assert layer.is_on_grid
    with pytest.warns(UserWarning, match="encodes it again"):
        layer.weight.mul_(2)
    assert layer.is_on_grid


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_follows_what_is_loaded(assign):
    layer = grid_layer()
    for source in (random_layer(24, 64, "cpu"), grid_layer()):
        layer.load_state_dict(source.state_dict(), assign=assign)
        assert layer.is_on_grid == source.is_on_grid
    layer.scales = 2 * layer.scales
    assert not layer.is_on_grid


def test_an_older_pickle_finds_its_kernel():
    layer = grid_layer()
    del layer._kind, layer.is_on_grid
    assert pickle.loads(pickle.dumps(layer)).is_on_grid


@pytest.mark.unsanitized
def test_one_compiled_graph_and_its_gradients_serve_any_length(device):
    torch.compiler.reset()
    layer = grid_layer(device=device)
    exact = codec_truth.weight(*layer.packed)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, MAX_GRID_TOKENS, MAX_GRID_TOKENS + 1):
        x = torch.randn(tokens, 64, device=device).half().requires_grad_()
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            found = compiled(x)
        assert_product(found.detach(), x.detach(), exact, layer.bias)
        found.sum().backward()
        assert_product(x.grad, torch.ones_like(found), exact.T)


@pytest.mark.parametrize("arch", [89, 90])
@torch.no_grad()
def test_nothing_compiles_after_warmup(arch):
    layer = grid_layer(1024, 4096)
    with variants(GPUS[arch]) as seen:
        layer.warmup([1, 2], [MAX_GRID_TOKENS])
        warmed = set(seen)
        seen.clear()
        for length in (1, 3, 9, 19, 40, 97, MAX_GRID_TOKENS):
            x = torch.zeros(2, length, 4096).half()
            for view in (x, x[0], x[:, 1:]):
                layer(view)
    assert seen == warmed
