"""The ops keep the promises that PyTorch makes for its own."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from benchmarks.cases import activation as cases
from benchmarks.cases.activation_peers import EAGER
from fastkern import activation
from tests.activation.support import (
    QUANT,
    assert_right,
    blank_out,
    call,
    every_float_op,
    every_op,
    inputs_of,
    same_bits,
)
from tests.distributed import fake_mesh


def others_of(op, scale):
    return (scale,) if op == QUANT else cases.SCALARS.get(op, ())


@pytest.fixture
def x(device):
    """Its signature is known already, so that each test meets the fast path."""
    x = torch.randn(4, 32, device=device)
    call("silu_and_mul", x, out=call("silu_and_mul", x))
    return x


@pytest.mark.slow
@every_op
@pytest.mark.unsanitized
def test_opcheck(x, op, monkeypatch):
    inputs = inputs_of(op, x)
    if op == QUANT:
        # opcheck looks for mutation with allclose, which PyTorch lacks for fp8.
        allclose = torch.allclose
        monkeypatch.setattr(
            torch, "allclose", lambda a, b, **kw: allclose(a.float(), b.float(), **kw)
        )
    out = torch.zeros_like(blank_out(op, x))
    verdicts = torch.library.opcheck(getattr(torch.ops.fastkern, op), (out, *inputs))
    assert set(verdicts.values()) == {"SUCCESS"}
    x.requires_grad_(op != QUANT)  # opcheck sums the output, and fp8 has no sum.
    verdicts = torch.library.opcheck(getattr(torch.ops.fastkern, f"{op}_functional"), inputs)
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.unsanitized
def test_compiles_once_for_all_shapes(device):
    torch.compiler.reset()

    def layer(x, scale, outs):
        results = []
        for op, out in zip(cases.FORWARD_OPS, outs, strict=True):
            inputs = x, *others_of(op, scale)
            results += [call(op, *inputs), call(op, *inputs, out=out)]
        return results

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for shape, stance in [((3, 40), "default"), ((17, 64), "fail_on_recompile")]:
        x, scale = inputs_of(QUANT, torch.randn(shape, device=device).half())
        outs = [blank_out(op, x) for op in cases.FORWARD_OPS]
        with torch.compiler.set_stance(stance):
            results = compiled(x, scale, outs)
        for op, out, allocated, returned in zip(
            cases.FORWARD_OPS, outs, results[::2], results[1::2], strict=True
        ):
            assert_right(op, allocated, inputs_of(op, x))
            assert same_bits(out, allocated)
            assert same_bits(returned, allocated)


@pytest.mark.unsanitized
def test_compiled_gradient_and_error(x):
    compiled = torch.compile(activation.gelu_and_mul, fullgraph=True, backend="aot_eager")
    x.requires_grad_()
    found, expected = (
        torch.autograd.grad(f(x).sum(), x) for f in (compiled, EAGER["gelu_and_mul"])
    )
    torch.testing.assert_close(found, expected)
    with pytest.raises(Exception, match="x must have an even last dimension"):
        compiled(x[:, :31])


def test_tracers_record_one_op(x):
    def layer(x):
        return activation.silu_and_mul(x)

    for graph in (make_fx(layer)(x), torch.fx.symbolic_trace(layer)):
        targets = [node.target for node in graph.graph.nodes if node.op == "call_function"]
        assert targets == [torch.ops.fastkern.silu_and_mul_functional.default]


def test_dispatch_modes_see_the_op(x):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs)

    out = blank_out("silu_and_mul", x)
    with Recorder():
        call("silu_and_mul", x, out=out)
    assert seen == [torch.ops.fastkern.silu_and_mul.default]
    assert_right("silu_and_mul", out, (x,))


def test_fake_and_meta_tensors(x):
    with FakeTensorMode() as mode:
        fake = call("silu_and_mul", mode.from_tensor(x))
    assert (fake.shape, fake.device, fake.fake_mode) == ((4, 16), x.device, mode)
    meta = call("silu_and_mul", x.to("meta"))
    assert (meta.shape, meta.is_meta) == ((4, 16), True)


def test_subclasses(x):
    class Tagged(torch.Tensor):
        pass

    assert type(call("silu_and_mul", x.as_subclass(Tagged))) is Tagged
    out = TwoTensor(blank_out("silu_and_mul", x), blank_out("silu_and_mul", x))
    call("silu_and_mul", TwoTensor(x, -x), out=out)
    assert_right("silu_and_mul", out.b, (-x,))
    assert out._version > 0


def test_lazily_negated_and_zero_tensors(x):
    assert_right("silu_and_mul", call("silu_and_mul", x._neg_view()), (-x,))
    zeros = torch._efficientzerotensor(x.shape, device=x.device)
    assert not call("silu_and_mul", zeros).any()


def test_a_copy_on_write_out_spares_its_twin(x):
    twin = torch.zeros(4, 16, device=x.device)
    out = call("silu_and_mul", x, out=twin._lazy_clone())
    assert_right("silu_and_mul", out, (x,))
    assert not twin.any()


@every_op
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_vmap(x, op, mode):
    _, *others = inputs_of(op, x)
    with mode():
        for dim, rows in [(0, x), (1, x.T)]:
            result = torch.vmap(lambda row: call(op, row, *others), in_dims=dim)(rows)
            assert_right(op, result, (x, *others))


def test_a_dtensor_keeps_its_rows_sharded_in_both_passes(x):
    with fake_mesh(x.device.type) as mesh:
        for op in ("silu_and_mul", "swigluoai_and_mul"):
            sharded, *scalars = inputs_of(op, DTensor.from_local(x, mesh, [Shard(0)]))
            result = call(op, sharded.requires_grad_(), *scalars)
            (gradient,) = torch.autograd.grad(result, sharded, result.detach())
            assert result.placements == gradient.placements == (Shard(0),)
            local = result.detach().to_local()
            assert_right(op, local, (x, *scalars))
            assert_right(f"{op}_backward", gradient.to_local(), (local, x, *scalars))


@every_op
def test_under_autocast_behind_fp32_parameters(x, op):
    linear = torch.nn.Linear(32, 32, device=x.device)
    with torch.autocast(x.device.type, torch.bfloat16):
        inputs = inputs_of(op, linear(x))
        result, wide = call(op, *inputs), call(op, *inputs_of(op, x))
    assert_right(op, result.detach(), inputs_of(op, inputs[0].detach()))
    assert_right(op, wide, inputs_of(op, x))
    result.float().sum().backward()
    assert linear.weight.grad.isfinite().all()
    assert linear.weight.grad.any()


@pytest.mark.unsanitized
def test_export_with_a_dynamic_length(x):
    class Layer(torch.nn.Module):
        def forward(self, x, scale):
            return [call(op, x, *others_of(op, scale)) for op in cases.FORWARD_OPS]

    dynamic = {0: torch.export.Dim("length", max=512)}, None
    exported = torch.export.export(Layer(), inputs_of(QUANT, x), dynamic_shapes=dynamic).module()
    longer = torch.randn(37, 32, device=x.device)
    for op, result in zip(cases.FORWARD_OPS, exported(*inputs_of(QUANT, longer)), strict=True):
        assert_right(op, result, inputs_of(op, longer))


@pytest.mark.unsanitized
@pytest.mark.parametrize("op", cases.SCALARS)
def test_a_scalars_value_never_recompiles(x, op):
    torch.compiler.reset()
    compiled = torch.compile(getattr(activation, op), fullgraph=True, backend="aot_eager")
    grad, x = blank_out(op, x).normal_(), x.requires_grad_()
    for step in range(10):
        scalars = [(step + 1) * 0.11 * value for value in cases.SCALARS[op]]
        # Dynamo learns from the second value that they change.
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            result = compiled(x, *scalars)
        assert_right(op, result.detach(), (x.detach(), *scalars))
        (gradient,) = torch.autograd.grad(result, x, grad)
        assert_right(f"{op}_backward", gradient, (grad, x, *scalars))


def test_inference_mode(x):
    with torch.inference_mode():
        out = call("silu_and_mul", x)
        for _ in range(2):
            call("silu_and_mul", -x, out=out)
    assert out.is_inference()
    assert_right("silu_and_mul", out, (-x,))


@pytest.mark.parametrize(
    "write", [lambda out, x: call("silu_and_mul", x, out=out), torch.ops.fastkern.silu_and_mul]
)
def test_overwriting_a_saved_tensor_is_noticed(x, write):
    out = call("silu_and_mul", x)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    write(out, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_op
def test_gradients_match_float64(x, op):
    inputs = inputs_of(op, x)
    leaves = [value.requires_grad_() for value in inputs if torch.is_tensor(value)]
    result = call(op, *inputs)
    with torch.no_grad():
        assert same_bits(result, call(op, *inputs))
    upstream = torch.randn_like(result, dtype=torch.float32).to(result.dtype)
    found = torch.autograd.grad(result, leaves, upstream)
    expected = torch.autograd.grad(cases.truth(op, *inputs).values, leaves, upstream.double())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@every_float_op
def test_gradients_stay_finite_for_huge_gates(device, op):
    x = torch.tensor([1e30, -1e30, 1.0, 1.0], device=device, requires_grad=True)
    assert torch.autograd.grad(call(op, *inputs_of(op, x)).sum(), x)[0].isfinite().all()


def test_second_derivative(x):
    def curvature(function):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    x.requires_grad_()
    torch.testing.assert_close(curvature(activation.silu_and_mul), curvature(EAGER["silu_and_mul"]))


def test_hooks_fire_once_under_checkpointing(x):
    gradients = []
    x.requires_grad_().register_hook(gradients.append)
    checkpoint(activation.silu_and_mul, x, use_reentrant=False).sum().backward()
    assert len(gradients) == 1
    torch.testing.assert_close(x.grad, torch.func.grad(lambda x: EAGER["silu_and_mul"](x).sum())(x))


def test_out_with_a_needed_gradient_is_refused(x):
    out = torch.zeros(4, 16, device=x.device)
    for name, arguments in [
        ("x", (out, x.clone().requires_grad_())),
        ("out", (out.clone().requires_grad_(), x)),
    ]:
        with pytest.raises(RuntimeError, match=f"out= does not support .* {name} requires grad"):
            call("silu_and_mul", arguments[1], out=arguments[0])
        with pytest.raises(RuntimeError, match=f"{name} requires grad"):
            torch.ops.fastkern.silu_and_mul(*arguments)
        assert not arguments[0].any()
    with torch.no_grad():
        assert_right("silu_and_mul", call("silu_and_mul", torch.nn.Parameter(x), out=out), (x,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_forward_mode_is_refused_rather_than_dropped(x):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="x has a forward-mode"):
        call("silu_and_mul", forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match="x has a forward-mode"):
        torch.func.jvp(activation.silu_and_mul, (x,), (x,))
