import pytest
import torch

from fastkern import layout
from fastkern.layout import ops, reference
from fastkern.runtime.op import Op

DEFINITIONS = {op.name: op for op in vars(ops).values() if isinstance(op, Op)}
every_op = pytest.mark.parametrize("op", DEFINITIONS)
TWO_TENSORS = [
    name
    for name, op in DEFINITIONS.items()
    if {*op.parameters.values()} == {"Tensor"} and len(op.parameters) == 2
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def arguments(op, size, new):
    """Valid inputs for a video of `size` = (B, C, T, H, W), with tensors made by `new(*shape)`."""
    b, c, t, h, w = size
    return {
        "ndhwc_to_ncdhw": lambda: (new(b, t, h, w, c),),
        "ndhwc_to_ncdhw_bias": lambda: (new(b, t, h, w, c), new(c)),
        "ndhwc_to_ncdhw_add": lambda: (new(b, t, h, w, c), new(*size)),
        "add_bias_ncdhw": lambda: (new(*size), new(c)),
        "ncdhw_to_blc": lambda: (new(*size),),
        "ncdhw_quantize_fp8_static_ndhwc": lambda: (new(*size), 0.007),
        "upsample2x_quantize_fp8_static_nhwc": lambda: (new(b * t, c, h, w), 0.007),
        "pack_causal_cache3_nhwc": lambda: (new(b, c, 2, h, w), new(b, c, 1, h, w)),
        "update_cache2_ncdhw": lambda: (new(*size), new(b, c, 2, h, w)),
        "time_unshuffle2": lambda: (new(b, 2 * c, t, h, w),),
        "channel_to_space3d": lambda: (new(b, 2 * c, t, h, w), c, 2, 2, 4, True),
        "avg_pool3d_channels": lambda: (new(b, c, t, 2 * h, 2 * w), 2 * c, 2, 2, 4),
        "patch_im2col": lambda: (new(b * t, 2 * h, 2 * w, c), 2),
    }[op]()


def maker(device, dtype=torch.bfloat16):
    return lambda *shape: torch.randn(shape, device=device).to(dtype)


def expected(op, inputs):
    return getattr(reference, op)(*inputs)


def blank_out(op, inputs):
    shape, dtype, device = DEFINITIONS[op].check(*inputs)
    return torch.full(shape, torch.nan, device=device).to(dtype)


def call(op, *inputs, out=None):
    """Every op as a function with `out`, the one that works in place included."""
    if op == "patch_im2col":
        return layout.patch_im2col(inputs[0], out, patch_size=inputs[1])
    if op != "add_bias_ncdhw":
        return getattr(layout, op)(*inputs, out=out)
    if out is None:
        return layout.add_bias_ncdhw(inputs[0].clone(), inputs[1])
    torch.ops.fastkern.add_bias_ncdhw(out, *inputs)
    return out


def assert_identical(found, wanted):
    """Bit for bit, except that any NaN matches any other."""
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    found, wanted = (tensor.float().cpu() for tensor in (found, wanted))
    assert torch.equal(found.isnan(), wanted.isnan())
    assert torch.equal(*(t.masked_fill(t.isnan(), 0).view(torch.int32) for t in (found, wanted)))
