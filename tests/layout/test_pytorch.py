import pytest
import torch

from benchmarks.cases.layout_peers import EAGER
from benchmarks.harness import memory
from fastkern import layout
from tests.layout.support import (
    DEFINITIONS,
    arguments,
    assert_identical,
    blank_out,
    call,
    every_op,
    expected,
    maker,
)

SIZE = (2, 4, 3, 2, 4)


@every_op
def test_flashrt_names(op):
    assert getattr(layout, f"{op}_bf16") is getattr(layout, op)


@every_op
@pytest.mark.unsanitized
def test_opcheck(device, op):
    inputs = arguments(op, SIZE, maker(device, torch.float32))
    checked = [(f"{op}_functional", inputs)]
    if "quantize" not in op:  # opcheck can neither compare nor sum fp8.
        checked.append((op, (torch.zeros_like(blank_out(op, inputs)), *inputs)))
    for name, values in checked:
        verdicts = torch.library.opcheck(getattr(torch.ops.fastkern, name), values)
        assert set(verdicts.values()) == {"SUCCESS"}


@every_op
@pytest.mark.unsanitized
def test_compiles_with_dynamic_shapes(device, op):
    torch.compiler.reset()

    def both(out, *inputs):
        return call(op, *inputs), call(op, *inputs, out=out)

    compiled = torch.compile(both, fullgraph=True, dynamic=True)
    for size, stance in [((13, 4, 5, 7, 11), "default"), ((3, 4, 9, 13, 6), "fail_on_recompile")]:
        inputs = arguments(op, size, maker(device))
        with torch.compiler.set_stance(stance):
            results = compiled(blank_out(op, inputs), *inputs)
        for result in results:
            assert_identical(result, expected(op, inputs))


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
