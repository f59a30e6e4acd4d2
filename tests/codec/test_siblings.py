"""Layers that take the same input share launches, and still give what each would alone."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

from benchmarks.cases import codec_truth
from fastkern import codec
from fastkern.codec import ops
from fastkern.codec.siblings import SIBLING_LINEAR
from fastkern.runtime import merging
from tests.backends import ops_interpreted
from tests.codec.support import assert_product, packed_on_grid
from tests.codec.test_kernels import slow
from tests.machine_code import H100, check_plan, every_gpu, planned

NAMES = "q_proj", "k_proj", "v_proj"


def weights(rows, columns, stages=4, device="cpu"):
    found = [packed_on_grid(n, columns, stages, device, seed) for seed, n in enumerate(rows)]
    return [weight._replace(signs=found[0].signs) for weight in found]


def inputs(x, packed, biases=(None,) * 3):
    layers = (t for weight, bias in zip(packed, biases, strict=False) for t in (*weight[:4], bias))
    return x, packed[0].signs, *layers


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("tokens", "rows", "columns", "stages"),
    [
        (1, (70, 20, 33), 200, 2),
        (5, (40, 17), 200, 2),
        slow(1, (33, 140), 2100, 4),
        slow(19, (50, 16, 3), 5000, 3),
        slow(70, (130, 20, 20), 576, 4),
    ],
)
def test_the_kernels(place, tokens, rows, columns, stages):
    packed = weights(rows, columns, stages, place)
    x, *biases = (torch.randn(n, device=place).bfloat16() for n in ((tokens, columns), *rows))
    with ops_interpreted(place == "cpu"):
        results = SIBLING_LINEAR[len(rows)](*inputs(x, packed, biases))
    for result, weight, bias in zip(results, packed, biases, strict=True):
        assert_product(result, x, codec_truth.weight(*weight), bias)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("rows", [(4096, 1024, 1024), (14336, 14336), (70000, 64)])
def test_layers_that_fill_the_gpu(rows):
    packed = weights(rows, 4096, device="cuda")
    dense = [codec_truth.weight(*weight) for weight in packed]
    for tokens in (1, 8, 33, 64, 200):
        x = torch.randn(tokens, 4096, device="cuda").bfloat16()
        for result, weight in zip(
            SIBLING_LINEAR[len(rows)](*inputs(x, packed)), dense, strict=True
        ):
            assert_product(result, x, weight)


@pytest.mark.slow
@every_gpu
def test_the_kernels_compile(gpu):
    x = torch.empty(8, 4096, dtype=torch.bfloat16)
    check_plan(SIBLING_LINEAR[3], gpu, *inputs(x, weights((4096, 1024, 1024), 4096)))


def test_parts_share_what_the_gpu_holds():
    x = torch.empty(1, 2048, dtype=torch.bfloat16)
    launch = planned(SIBLING_LINEAR[3], H100, *inputs(x, weights((4096, 1024, 1024), 2048)))[0]

    def clusters(resident):
        cut = merging.cut_to(launch, resident * launch.cluster)
        assert cut.grid[0] == sum(part.grid[0] for part in cut.parts)
        return [part.grid[0] // launch.cluster for part in cut.parts]

    assert [clusters(n) for n in (1, 12, 16)] == [[1, 1, 1], [8, 2, 2], [10, 3, 3]]
    assert clusters(1000) == [128, 32, 32]
    with pytest.raises(ValueError, match="same kernel, got 2"):
        merging.merge([launch.parts[0], replace(launch.parts[1], warps=1)])


def test_weights_of_other_kinds_are_refused():
    x, packed = torch.ones(32), weights((8,), 32) + weights((8,), 32, stages=2)
    with pytest.raises(ValueError, match="must agree in their stages"):
        SIBLING_LINEAR[2](*inputs(x, packed))


@pytest.fixture
def block(device):
    layers = nn.ModuleDict({name: nn.Linear(64, 8 * n) for n, name in enumerate(NAMES, 1)})
    codec.quantize_model(layers.to(device, torch.bfloat16), 2, beam=1)
    return layers


@pytest.fixture
def executed(monkeypatch):
    """The number of layers in each call of an op."""
    counts = []
    for op in (ops.GRID_LINEAR, *SIBLING_LINEAR.values()):

        def execute(*arguments, op=op):
            counts.append(op.outputs)
            return type(op).execute(op, *arguments)

        monkeypatch.setattr(op, "execute", execute)
        # On a GPU, the launcher would replay a stored program.
        monkeypatch.setattr(op, "launcher", None)
        monkeypatch.setattr(op, "_plan_and_launch", without_launcher(op))
        monkeypatch.setattr(op, "eager", op._route)
    return counts


def without_launcher(op):
    def launch(*arguments):
        result = type(op)._plan_and_launch(op, *arguments)
        op.eager = op._route
        return result

    return launch


def tokens_for(block, count=3):
    return torch.randn(count, 64, device=block.q_proj.signs.device).bfloat16()


def assert_right(result, layer, x):
    assert result.is_contiguous()
    assert_product(result, x, codec_truth.weight(*layer.packed), layer.bias)


def run(block, x):
    return [block[name](x) for name in NAMES]


@pytest.mark.parametrize(
    "copied", [lambda b: b, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))]
)
@torch.no_grad()
def test_eager_siblings_make_one_call(block, executed, copied):
    block = copied(block)
    for x in (tokens_for(block), tokens_for(block, 1)):
        for result, layer in zip(run(block, x), block.values(), strict=True):
            assert_right(result, layer, x)
    assert executed == [3, 3]


@torch.no_grad()
def test_a_loaded_model_shares_too(block, executed, tmp_path):
    codec.save(block, tmp_path / "file")
    fresh = nn.ModuleDict({name: nn.Linear(64, 8 * n) for n, name in enumerate(NAMES, 1)})
    run(codec.load(fresh.to(block.q_proj.bias), tmp_path / "file"), tokens_for(block))
    assert executed == [3]


@pytest.mark.filterwarnings("ignore:writing to a quantised weight")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        "x.mul_(2)",
        "x = x + 1",
        "k.weight.data += 0.5",
        "k.bias += 1",
        "k.row_scales = 2 * k.row_scales",
        "k.signs = -k.signs",
        "k.load_state_dict(k.state_dict() | {'signs': -k.signs})",
    ],
)
def test_a_change_between_the_calls_counts(block, change, mode):
    with mode():
        names = {"x": tokens_for(block), "k": block.k_proj}
        for _ in range(2):
            block.q_proj(names["x"])
            exec(change, names)
            assert_right(block.k_proj(names["x"]), block.k_proj, names["x"])
            block.v_proj(names["x"])


@torch.no_grad()
def test_results_that_nobody_collects_are_not_computed_again(block, executed):
    x, other = tokens_for(block), tokens_for(block)
    for _ in range(2):
        block.q_proj(x), block.k_proj(other), block.v_proj(other)
    assert executed == [3, 1, 1, 1, 1, 1]
    executed.clear()
    run(block, x), run(block, x)
    assert executed == [1, 1, 1, 3]


@torch.no_grad()
def test_a_hook_may_bring_the_weight(block):
    x, state = tokens_for(block), copy.deepcopy(block.k_proj.state_dict())
    block.k_proj.row_scales.data.zero_()

    def bring(layer, _):
        layer.row_scales.data.copy_(state["row_scales"])

    block.k_proj.register_forward_pre_hook(bring)
    assert_right(run(block, x)[1], block.k_proj, x)


@torch.no_grad()
def test_warming_up_compiles_the_shared_kernels_and_the_others(block, executed):
    block.q_proj.warmup([1], [1])
    assert set(executed) == {1, 3}


def compiled(source, block):
    torch.compiler.reset()
    names = {"torch": torch, "__name__": __name__} | dict(zip("qkv", block.values(), strict=True))
    exec(f"def function(x): {source}", names)
    function = names["function"]
    return function, torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("source", "calls"),
    [
        ("return v(x), q(x).sin(), k(x)", [3]),
        slow("y = x + 1; return q(x), k(y), v(y)", [1, 2]),
        slow("return q(x), k(x), v(x), q(x)", [3, 1]),
        slow("a = q(x); x.mul_(2); return a, k(x)", [1, 1]),
        slow("y = x[1:]; a = q(x); y.data.mul_(2); return a, k(x)", [1, 1]),
        slow("a = q(x); k.row_scales.mul_(2); return a, k(x)", [1, 1]),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, slow(torch.inference_mode)])
def test_compiled_siblings_make_one_call(block, executed, source, calls, mode):
    x, other = tokens_for(block), copy.deepcopy(block)
    # With gradients enabled, eager layers share nothing.
    wanted = compiled(source, other)[0](x.clone())
    executed.clear()
    with mode():
        found = compiled(source, block)[1](x.clone())
    assert executed == calls
    torch.testing.assert_close(found, wanted)


@pytest.mark.slow
@pytest.mark.unsanitized
@torch.no_grad()
def test_compiled_code_notices_other_signs(block, executed):
    x, (_, function) = tokens_for(block), compiled("return q(x), k(x), v(x)", block)
    function(x)
    block.k_proj.load_state_dict(block.k_proj.state_dict() | {"signs": -block.k_proj.signs})
    assert_right(function(x)[1], block.k_proj, x)
    assert executed == [3, 2, 1]


@pytest.mark.slow
@pytest.mark.unsanitized
def test_gradients_flow_through_siblings(block):
    x = tokens_for(block).requires_grad_()
    wanted = sum(layer.dequantize().float().sum(0) for layer in block.values()).expand_as(x)
    for function in compiled("return q(x).sum() + k(x).sum() + v(x).sum()", block):
        (found,) = torch.autograd.grad(function(x), x)
        torch.testing.assert_close(found.float(), wanted, rtol=0.02, atol=0.02)
