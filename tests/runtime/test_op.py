"""The contract, on small ops of this file's own. Their references stand in for kernels."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from fastkern.runtime.checks import Output
from fastkern.runtime.op import Batch, Gradient, Op
from fastkern.runtime.plan import Plan
from tests.distributed import fake_mesh

calls = []


def define(name, parameters, check, reference, **options):
    def recorded(*inputs):
        calls.append((name, tuple(inputs[0].shape)))
        return reference(*inputs)

    return Op(f"test_{name}", parameters, check, recorded, lambda *_: Plan([]), **options)


def like_first(x, *_):
    return Output.like(x)


def check_scaled(x, weight, scale, shift):
    if scale is not None and scale < 0:
        raise ValueError(f"scale must not be negative, got {scale}")
    return Output.like(x)


def accumulate(x, total):
    total += x
    return 2 * x


def check_sign(x):
    if (x < 0).any():
        raise ValueError("x must not be negative")


SCALED = {"x": "Tensor", "weight": "Tensor", "scale": "SymFloat", "shift": "SymInt"}
SCALE_BACKWARD = define(
    "scale_gradient",
    {"gradient": "Tensor", **SCALED},
    like_first,
    lambda gradient, x, weight, scale, shift: gradient * 2 * x * weight * scale,
)
SCALE = define(
    "scale",
    SCALED,
    check_scaled,
    lambda x, weight, scale, shift: x * x * weight * scale + shift,
    backward=SCALE_BACKWARD,
    batch=Batch(("x",), core_ndim=1),
)
PAIRS = {
    kind: define(
        f"pair_{kind.name.lower()}",
        {"x": "Tensor"},
        lambda x: (Output.like(x), Output(x.shape[:-1], torch.int64, x.device)),
        lambda x: (x.sin(), x.argmax(-1)),
        outputs=2,
        backward=kind,
    )
    for kind in Gradient
}
ACCUMULATE = define(
    "accumulate",
    {"x": "Tensor", "total": "Tensor!"},
    like_first,
    accumulate,
    batch=Batch(("x", "total"), core_ndim=1),
)
ROOT = define("root", {"x": "Tensor"}, like_first, torch.sqrt, value_checks={"x": check_sign})


@pytest.fixture(autouse=True)
def fresh():
    calls.clear()
    torch.compiler.reset()


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("run", [SCALE, torch.ops.fastkern.test_scale_functional])
def test_the_backward_op_serves_and_the_reference_gives_the_rest(run):
    x, weight = leaves((3, 4), (4,))
    run(x, weight.detach(), 0.5, 1).sum().backward()
    assert [name for name, _ in calls] == ["scale", "scale_gradient"]
    assert torch.autograd.gradcheck(lambda *both: run(*both, 0.5, 1), (x, weight))
    assert torch.autograd.gradgradcheck(lambda *both: run(*both, 0.5, 1), (x, weight))


@pytest.mark.parametrize("wrap", [lambda same: same, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", [Gradient.REFERENCE, Gradient.OPAQUE_REFERENCE])
def test_several_outputs(kind, wrap):
    (x,) = leaves((3, 4))
    sines, largest = wrap(lambda x: PAIRS[kind](x))(x)
    assert_close((sines, largest), (x.sin(), x.argmax(-1)))
    assert_close(torch.autograd.grad(sines.sum(), x), (x.cos(),))


def test_a_gradient_is_never_dropped_in_silence():
    (x,) = leaves((3, 4))
    with pytest.raises(RuntimeError, match="has no gradient"):
        PAIRS[Gradient.NONE](x)
    with pytest.raises(RuntimeError, match="has no gradient"):
        ACCUMULATE(x, torch.zeros_like(x))
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(PAIRS[Gradient.OPAQUE_REFERENCE](x)[0].sum(), x, create_graph=True)


@pytest.mark.parametrize("wrap", [lambda same: same, compiled], ids=["eager", "compiled"])
def test_state_is_updated_in_place(wrap):
    x, total = torch.randn(3), torch.ones(3)
    assert_close(wrap(lambda *inputs: ACCUMULATE(*inputs))(x, total), 2 * x)
    assert_close(total, 1 + x)
    assert total._version > 0


def test_state_must_not_overlap_and_takes_no_out():
    x = torch.randn(3)
    with pytest.raises(ValueError, match="total must not overlap x"):
        ACCUMULATE(x, x)
    with pytest.raises(TypeError, match="takes no out"):
        ACCUMULATE.eager(torch.empty(3), x, torch.ones(3))


@pytest.mark.parametrize("wrap", [lambda same: same, compiled], ids=["eager", "compiled"])
def test_values_are_checked_on_every_call(wrap):
    root = wrap(lambda x: ROOT(x))
    assert root(torch.tensor([4.0])) == 2
    with pytest.raises(ValueError, match="must not be negative"):
        root(torch.tensor([-4.0]))


@pytest.mark.parametrize("mode", ["allocating", "gradient", "out"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_scalars_value_never_recompiles(backend, mode):
    x, weight = (tensor.requires_grad_(mode == "gradient") for tensor in leaves((3, 4), (4,)))
    out, counter = (
        torch.empty_like(x) if mode == "out" else None,
        CompileCounterWithBackend(backend),
    )
    run = torch.compile(
        lambda *s: SCALE.traced(out, x, weight, *s), fullgraph=True, backend=counter
    )
    for shift in range(2, 14):
        result, wanted = run(shift / 7, shift), x * x * weight * (shift / 7) + shift
        assert_close(result, wanted)
        if mode == "gradient":
            assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (result, wanted)))
    assert counter.frame_count == 2
    with pytest.raises(ValueError, match="scale must not be negative"):
        run(-1.5, 3)


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize(("shape", "launched"), [((4, 5), (5, 4)), ((2, 5, 4), (10, 4))])
def test_vmap_makes_one_call(shape, launched, grad):
    x, weight = leaves(shape, (4,))
    with torch.set_grad_enabled(grad):
        result = torch.vmap(lambda row: SCALE(row, weight, 2.0, 0), in_dims=1)(x)
    wanted = x.movedim(1, 0) ** 2 * weight * 2
    assert calls == [("scale", launched)]
    assert_close(result, wanted)
    if grad:
        assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (result, wanted)))


def test_vmap_of_weights_outputs_state_and_out():
    x, weights, total, out = (
        torch.randn(3, 4),
        torch.randn(3, 4),
        torch.ones(3, 4),
        torch.ones(3, 4),
    )
    assert_close(torch.vmap(lambda w: SCALE(x[0], w, 1.0, 0))(weights), x[0] ** 2 * weights)
    assert_close(torch.vmap(PAIRS[Gradient.REFERENCE])(x), (x.sin(), x.argmax(-1)))
    assert_close((torch.vmap(ACCUMULATE)(x, total), total), (2 * x, 1 + x))
    torch.vmap(lambda o, row: SCALE.eager(o, row, weights[0], 1.0, 0))(out, x)
    assert_close(out, x * x * weights[0])
    with pytest.raises(ValueError, match="vmap must map it too"):
        torch.vmap(lambda row: ACCUMULATE(row, total[0]))(x)


@pytest.mark.parametrize("wrap", [lambda same: same, compiled], ids=["eager", "compiled"])
def test_a_dtensor_keeps_its_rows(wrap):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    local, weight = leaves((3, 4), (4,))
    with fake_mesh() as mesh:
        x = DTensor.from_local(local, mesh, [Shard(0)])
        y = wrap(lambda *t: SCALE(*t, 1.0, 0))(x, DTensor.from_local(weight, mesh, [Replicate()]))
        assert (y.placements, y.shape) == ((Shard(0),), (6, 4))
        assert_close(y.to_local(), local * local * weight)
        assert_close(torch.autograd.grad(y.to_local().sum(), local), (2 * local * weight,))


def test_a_dtensor_as_state_and_one_that_is_cut_across_its_rows():
    from torch.distributed.tensor import DTensor, Replicate, Shard

    with fake_mesh() as mesh:
        x, total = (DTensor.from_local(torch.ones(3, 4), mesh, [Shard(0)]) for _ in range(2))
        ACCUMULATE(x, total)
        assert_close(total.to_local(), torch.full((3, 4), 2.0))
        y = SCALE(DTensor.from_local(torch.ones(3, 2), mesh, [Shard(1)]), torch.ones(4), 1.0, 0)
        assert (y.placements, calls[-1]) == ((Replicate(),), ("scale", (3, 4)))


def test_opcheck():
    x, weight = leaves((3, 4), (4,))
    ops = torch.ops.fastkern
    torch.library.opcheck(ops.test_scale_functional.default, (x, weight, 0.5, 1))
    torch.library.opcheck(ops.test_pair_opaque_reference.default, (x,))
    torch.library.opcheck(ops.test_accumulate.default, (torch.randn(3), torch.ones(3)))
