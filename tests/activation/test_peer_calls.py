"""Calls written for FlashInfer, sgl-kernel and vLLM."""

import pytest
import torch

from fastkern import activation
from tests.activation.support import (
    DEFINITIONS,
    QUANT,
    assert_right,
    blank_out,
    call,
    every_op,
    inputs_of,
    same_bits,
)


@pytest.fixture
def x(device):
    return 4 * torch.randn(4, 32, device=device)


def others_by_name(op, x):
    return dict(zip(list(DEFINITIONS[op].parameters)[1:], inputs_of(op, x)[1:], strict=True))


@every_op
def test_keywords_of_the_functions(x, op):
    function, others = getattr(activation, op), others_by_name(op, x)
    expected = call(op, *inputs_of(op, x))
    assert same_bits(function(input=x, **others), expected)
    for x_name, out_name in [("x", "out"), ("input", "out"), ("input", "result")]:
        for enable_pdl in (None, True, False):
            out = blank_out(op, x)
            assert function(**{x_name: x, out_name: out}, **others, enable_pdl=enable_pdl) is out
            assert same_bits(out, expected)


def test_flashinfers_order(x):
    out = blank_out("silu_and_mul", x)
    assert activation.silu_and_mul(x, out, True) is out
    assert_right("silu_and_mul", out, (x,))


@every_op
def test_vllms_order_and_keywords(x, op):
    operator, inputs = getattr(torch.ops.fastkern, op), inputs_of(op, x)
    others, vllms_name = others_by_name(op, x), "result" if op in ("silu_and_mul", QUANT) else "out"
    for write in [
        lambda out: operator(out, *inputs),
        lambda out: operator(out=out, x=x, **others),
        lambda out: operator(out, input=x, **others),
        lambda out: operator(**{vllms_name: out}, input=x, **others),
    ]:
        out = blank_out(op, x)
        assert write(out) is None
        assert_right(op, out, inputs)
        assert out._version > 0


@pytest.mark.parametrize("given", [{}, {"alpha": 1.0}, {"limit": 2.0}], ids=str)
def test_vllms_defaults(x, given):
    out, scalars = blank_out("swigluoai_and_mul", x), {"alpha": 1.702, "limit": 7.0} | given
    torch.ops.fastkern.swigluoai_and_mul(out, x, **given)
    assert_right("swigluoai_and_mul", out, (x, *scalars.values()))
    assert same_bits(activation.swigluoai_and_mul(x, **given), out)


@pytest.mark.unsanitized
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_keywords_under_torch_compile(x, mode, compiler):
    def layer(x):
        out = x.new_empty(4, 16)
        torch.ops.fastkern.silu_and_mul(result=out, input=x)
        return out, activation.silu_and_mul(input=x, enable_pdl=True)

    torch.compiler.reset()
    with mode():
        for result in torch.compile(layer, fullgraph=True, backend=compiler)(x):
            assert_right("silu_and_mul", result, (x,))


def test_vllms_keywords_drop_no_gradient(x):
    with pytest.raises(RuntimeError, match="x requires grad"):
        torch.ops.fastkern.silu_and_mul(result=x.new_empty(4, 16), input=x.requires_grad_())


def test_bad_keywords(x):
    out = torch.zeros(4, 16, device=x.device)
    for keywords, message in [
        ({"x": x, "input": x}, "input is another name for x, .* got both"),
        ({"x": x, "result": out}, "result is another name for out, .* got both"),
        ({"x": x, "enable_pdl": "yes"}, "enable_pdl must be a bool or None, got str"),
        ({}, "x must be a tensor, got NoneType"),
    ]:
        with pytest.raises(TypeError, match=message):
            activation.silu_and_mul(out=out, **keywords)
    with pytest.raises(TypeError, match="scale must be a tensor, got NoneType"):
        activation.silu_and_mul_quant(input=x)
    assert not out.any()
