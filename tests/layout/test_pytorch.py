import pytest
import torch

from benchmarks.cases.layout_peers import EAGER
from benchmarks.harness import memory
from fastkern import layout
from tests.distributed import fake_mesh
from tests.layout.support import (
    DEFINITIONS,
    TWO_TENSORS,
    arguments,
    assert_identical,
    blank_out,
    call,
    every_op,
    expected,
    maker,
    slow,
)

SIZE = (2, 4, 3, 2, 4)
FLASHRT_KEYWORDS = {
    "ndhwc_to_ncdhw": "x out",
    "ndhwc_to_ncdhw_bias": "x bias out",
    "ndhwc_to_ncdhw_add": "x residual out",
    "add_bias_ncdhw": "x bias",
    "ncdhw_to_blc": "x out",
    "ncdhw_quantize_fp8_static_ndhwc": "x scale out",
    "upsample2x_quantize_fp8_static_nhwc": "x scale out",
    "pack_causal_cache3_nhwc": "previous current out",
    "update_cache2_ncdhw": "cur prev out",
    "time_unshuffle2": "x out",
    "channel_to_space3d": "x out_channels temporal_factor spatial_factor repeats first_chunk out",
    "avg_pool3d_channels": "x out_channels factor_t factor_s group_size out",
    "patch_im2col": "x patch_size out",
}


@every_op
def test_flashrt_names_and_keywords(op):
    function, inputs = getattr(layout, f"{op}_bf16"), arguments(op, SIZE, maker("cpu"))
    assert function is getattr(layout, op)
    wanted = expected(op, inputs)
    keywords = dict(
        zip(FLASHRT_KEYWORDS[op].split(), (*inputs, blank_out(op, inputs)), strict=False)
    )
    result = function(**keywords)
    assert result is keywords.get("out", inputs[0])
    assert_identical(result, wanted)


@every_op
@pytest.mark.slow
@pytest.mark.unsanitized
def test_opcheck(device, op):
    inputs = arguments(op, SIZE, maker(device, torch.float32))
    checked = [(f"{op}_functional", inputs)]
    if "quantize" not in op:  # opcheck can neither compare nor sum fp8.
        checked.append((op, (torch.zeros_like(blank_out(op, inputs)), *inputs)))
    for name, values in checked:
        verdicts = torch.library.opcheck(getattr(torch.ops.fastkern, name), values)
        assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.unsanitized
def test_every_op_compiles_with_dynamic_shapes(device):
    torch.compiler.reset()

    def all_ops(inputs, outs):
        return {op: (call(op, *inputs[op]), call(op, *inputs[op], out=outs[op])) for op in inputs}

    compiled = torch.compile(all_ops, fullgraph=True, dynamic=True)
    for size, stance in [((13, 4, 5, 7, 11), "default"), ((3, 4, 9, 13, 6), "fail_on_recompile")]:
        inputs = {op: arguments(op, size, maker(device)) for op in DEFINITIONS}
        with torch.compiler.set_stance(stance):
            results = compiled(inputs, {op: blank_out(op, inputs[op]) for op in inputs})
        for op in DEFINITIONS:
            for result in results[op]:
                assert_identical(result, expected(op, inputs[op]))


def assert_never_recompiles(op, calls, needs_gradient):
    """The first call compiles for its values, and the second for any."""
    torch.compiler.reset()
    compiled = torch.compile(getattr(layout, op), fullgraph=True, backend="aot_eager")
    for position, (x, *numbers) in enumerate(calls):
        x.requires_grad_(needs_gradient)
        with torch.compiler.set_stance("default" if position < 2 else "fail_on_recompile"):
            found = compiled(x, *numbers)
        wanted = expected(op, (x, *numbers))
        assert_identical(found, wanted)
        if needs_gradient:
            upstream = torch.randn(found.shape, device=x.device).to(found.dtype)
            torch.testing.assert_close(
                *(torch.autograd.grad(y, x, upstream) for y in (found, wanted))
            )


with_and_without_gradient = pytest.mark.parametrize("needs_gradient", [False, slow(True)])


@pytest.mark.unsanitized
@with_and_without_gradient
@pytest.mark.parametrize("op", [op for op in DEFINITIONS if "quantize" in op])
def test_a_new_scale_never_recompiles(device, op, needs_gradient):
    x, _ = arguments(op, SIZE, maker(device, torch.float32))
    assert_never_recompiles(op, [(x, 0.003 * n) for n in range(1, 12)], needs_gradient)
    with pytest.raises(ValueError, match="positive and finite in fp32, got -1"):
        torch.compile(getattr(layout, op), fullgraph=True, backend="aot_eager")(x, -1.0)


@pytest.mark.unsanitized
@with_and_without_gradient
def test_new_unfolding_factors_never_recompile(device, needs_gradient):
    x = maker(device, torch.float32)(2, 30, 2, 2, 3)
    factors = [
        (2, 2, 2, 9),
        (3, 4, 5, 11),
        *((2 + n % 3, 1 + n, 1 + n % 4, 20 + n) for n in range(10)),
    ]
    assert_never_recompiles(
        "channel_to_space3d", [(x, *each, False) for each in factors], needs_gradient
    )


@pytest.mark.unsanitized
@with_and_without_gradient
def test_new_pooling_factors_never_recompile(device, needs_gradient):
    x = maker(device, torch.float32)(2, 2, 11, 12, 12)
    factors = [(2, 2, 4), (5, 6, 3), *((1 + n, 1 + n % 4, 1 + n % 8) for n in range(10))]
    calls = [(x, 2 * ft * fs * fs // group, ft, fs, group) for ft, fs, group in factors]
    assert_never_recompiles("avg_pool3d_channels", calls, needs_gradient)


@every_op
@pytest.mark.unsanitized
def test_export_with_dynamic_frames_height_and_width(device, op):
    class Model(torch.nn.Module):
        def forward(self, tensors):
            return call(op, *tensors, *numbers)

    def split(size):
        inputs = arguments(op, size, maker(device))
        tensors = list(DEFINITIONS[op].tensors(None, inputs).values())
        return tensors, inputs[len(tensors) :]

    tensors, numbers = split((1, 4, 3, 5, 7))
    # PyTorch refuses a range in which a computed size, such as the pooled frames, can be 1.
    min_frames = 3 if op == "avg_pool3d_channels" else 1
    t = torch.export.Dim("t", min=min_frames, max=512)
    h, w = (torch.export.Dim(name, max=512) for name in "hw")
    by_size = {3: t, 5: h, 7: w, 10: 2 * h, 14: 2 * w}
    dynamic = [[by_size.get(size) for size in tensor.shape] for tensor in tensors]
    exported = torch.export.export(Model(), (tensors,), dynamic_shapes=(dynamic,)).module()
    for size in [(1, 4, min_frames, 2, 9), (1, 4, min_frames + 1, 3, 2), (1, 4, 8, 6, 3)]:
        tensors, _ = split(size)
        assert_identical(exported(tensors), expected(op, (*tensors, *numbers)))


@every_op
@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("maps_bias", [False, True])
def test_vmap(device, op, needs_gradient, maps_bias):
    inputs = arguments(op, SIZE, lambda *shape: maker(device, torch.float32)(*shape, 3))
    tensors = [t.requires_grad_() for t in inputs if torch.is_tensor(t)]
    inputs = [
        v[:, 0] if torch.is_tensor(v) and v.ndim == 2 and not maps_bias else v for v in inputs
    ]
    dims = [-1 if torch.is_tensor(v) and v.ndim > 1 else None for v in inputs]
    items = [
        [v if d is None else v[..., i] for v, d in zip(inputs, dims, strict=True)] for i in range(3)
    ]
    wanted = torch.stack([expected(op, item).float() for item in items])
    with torch.set_grad_enabled(needs_gradient):
        found = torch.vmap(lambda *item: call(op, *item).float(), tuple(dims))(*inputs)
    assert_identical(found, wanted)
    if needs_gradient:
        upstream = torch.randn_like(found)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, tensors, upstream) for y in (found, wanted))
        )


def test_a_mapped_fp32_bias_gets_its_gradient_under_autocast(device):
    x, bias = maker(device)(3, *SIZE), torch.randn(3, 4, device=device, requires_grad=True)
    wanted = (x + bias.view(3, 1, 4, 1, 1, 1)).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        torch.vmap(layout.add_bias_ncdhw)(x, bias)
    assert_identical(x, wanted)
    x.sum().backward()
    assert bias.grad.eq(x[0, :, 0].numel()).all()


@pytest.fixture
def mesh(device):
    with fake_mesh(device) as mesh:
        yield mesh


@pytest.mark.parametrize("op", [name for name, op in DEFINITIONS.items() if op.batch])
def test_a_dtensor_stays_sharded_by_batch(device, mesh, op):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def spread(tensor):
        return DTensor.from_local(tensor, mesh, [Shard(0) if tensor.ndim > 1 else Replicate()])

    inputs = arguments(op, SIZE, maker(device))
    wanted = expected(op, inputs)
    found = call(op, *(spread(v) if torch.is_tensor(v) else v for v in inputs))
    assert (found.placements, found.shape) == ((Shard(0),), (2 * len(wanted), *wanted.shape[1:]))
    assert_identical(found.to_local(), wanted)


@pytest.mark.unsanitized
@pytest.mark.parametrize("op", TWO_TENSORS)
@pytest.mark.parametrize("is_compiled", [False, slow(True)])
def test_autocast_takes_an_fp32_tensor_and_gives_it_an_fp32_gradient(device, op, is_compiled):
    torch.compiler.reset()
    first, second = arguments(op, (2, 4, 1, 2, 4), maker(device, torch.float32))
    inputs = first.bfloat16(), second.requires_grad_()
    function = torch.compile(call, fullgraph=True, backend="aot_eager") if is_compiled else call
    wanted = EAGER[op](inputs[0].float(), second).to(
        torch.bfloat16 if "bias" in op else torch.float32
    )
    upstream = torch.randn_like(wanted)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            found = function(op, *inputs)
        assert_identical(found, wanted)
        gradients = (
            torch.autograd.grad(y, second, upstream, retain_graph=True) for y in (found, wanted)
        )
        torch.testing.assert_close(*gradients)
        with pytest.raises(TypeError, match="must have dtype"):
            call(op, *inputs)


@pytest.mark.slow
@pytest.mark.unsanitized
def test_in_place_ops_compile(device):
    def block(x, residual, bias):
        layout.add_bias_ncdhw(layout.ndhwc_to_ncdhw_add(x, residual, out=residual), bias)

    x, residual = arguments("ndhwc_to_ncdhw_add", SIZE, maker(device))
    bias = maker(device)(4)
    wanted = x.permute(0, 4, 1, 2, 3) + residual + bias.view(4, 1, 1, 1)
    torch.compile(block, fullgraph=True)(x, residual, bias)
    assert_identical(residual, wanted)


@every_op
def test_gradients_match_eager(device, op):
    inputs = arguments(op, SIZE, maker(device, torch.float32))
    leaves = [t.requires_grad_() for t in DEFINITIONS[op].tensors(None, inputs).values()]
    result = call(op, *inputs)
    upstream = torch.randn_like(result, dtype=torch.float32).to(result.dtype)
    fresh = [value.clone() if torch.is_tensor(value) else value for value in inputs]
    torch.testing.assert_close(
        torch.autograd.grad(result, leaves, upstream),
        torch.autograd.grad(EAGER[op](*fresh), leaves, upstream, materialize_grads=True),
        # Sums of four gradients near 140 are taken in different orders.
        atol=1e-4,
        rtol=1e-6,
    )


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("op", [op for op in DEFINITIONS if op != "add_bias_ncdhw"])
def test_graphs_and_memory_with_strided_input(op):
    inputs = arguments(op, SIZE, lambda *shape: maker("cuda")(*shape, 2)[..., 0])
    assert memory.peak_bytes(lambda: call(op, *inputs)) == blank_out(op, inputs).nbytes
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(op, *inputs)
    inputs[0].normal_()
    graph.replay()
    assert_identical(result, expected(op, inputs))
