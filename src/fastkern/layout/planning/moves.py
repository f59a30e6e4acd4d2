"""The index map of each op that is a move: which output element takes which input element."""

from __future__ import annotations

from fastkern.layout.planning.tiling import plan_moves
from fastkern.layout.planning.views import Move, View
from fastkern.layout.reference import fp32_reciprocal
from fastkern.runtime.plan import Gpu, Operand, Plan

_TO_CHANNELS_FIRST = (0, 4, 1, 2, 3)
_TO_CHANNELS_LAST = (0, 2, 3, 4, 1)


def _per_channel(bias: Operand, shape: tuple[int, ...]) -> View:
    return View(bias, shape, (0, bias.strides[0], 0, 0, 0))


def ndhwc_to_ncdhw(gpu: Gpu, out: Operand, x: Operand) -> Plan:
    return plan_moves(gpu, Move(View.of(out), View.of(x).permute(_TO_CHANNELS_FIRST)))


def ndhwc_to_ncdhw_bias(gpu: Gpu, out: Operand, x: Operand, bias: Operand) -> Plan:
    source = View.of(x).permute(_TO_CHANNELS_FIRST)
    return plan_moves(gpu, Move(View.of(out), source, _per_channel(bias, out.shape)))


def ndhwc_to_ncdhw_add(gpu: Gpu, out: Operand, x: Operand, residual: Operand) -> Plan:
    source = View.of(x).permute(_TO_CHANNELS_FIRST)
    return plan_moves(gpu, Move(View.of(out), source, View.of(residual)))


def add_bias_ncdhw(gpu: Gpu, out: Operand, x: Operand, bias: Operand) -> Plan:
    return plan_moves(gpu, Move(View.of(out), View.of(x), _per_channel(bias, out.shape)))


def ncdhw_to_blc(gpu: Gpu, out: Operand, x: Operand) -> Plan:
    target = View.of(out).unflatten(1, x.shape[2:])
    return plan_moves(gpu, Move(target, View.of(x).permute(_TO_CHANNELS_LAST)))


def ncdhw_quantize_fp8_static_ndhwc(gpu: Gpu, out: Operand, x: Operand, scale: float) -> Plan:
    source = View.of(x).permute(_TO_CHANNELS_LAST)
    return plan_moves(gpu, Move(View.of(out), source, multiplier=fp32_reciprocal(scale)))


def upsample2x_quantize_fp8_static_nhwc(gpu: Gpu, out: Operand, x: Operand, scale: float) -> Plan:
    source = View.of(x).permute((0, 2, 3, 1))
    batch, down, right, channel = out.strides
    corners = View(out, source.shape, (batch, 2 * down, 2 * right, channel))
    move = Move(corners, source, multiplier=fp32_reciprocal(scale))
    return plan_moves(gpu, move._replace(copy_offsets=(right, down, down + right)))


def pack_causal_cache3_nhwc(gpu: Gpu, out: Operand, previous: Operand, current: Operand) -> Plan:
    frames = View.of(out).unflatten(3, (3, current.shape[1])).permute((0, 4, 3, 1, 2))
    return plan_moves(
        gpu,
        Move(frames.narrow(2, 0, 2), View.of(previous)),
        Move(frames.narrow(2, 2, 1), View.of(current)),
    )


def update_cache2_ncdhw(gpu: Gpu, out: Operand, cur: Operand, prev: Operand) -> Plan:
    new = min(cur.shape[2], 2)
    kept = 2 - new
    return plan_moves(
        gpu,
        Move(View.of(out).narrow(2, 0, kept), View.of(prev).narrow(2, new, kept)),
        Move(View.of(out).narrow(2, kept, new), View.of(cur).narrow(2, cur.shape[2] - new, new)),
    )


def time_unshuffle2(gpu: Gpu, out: Operand, x: Operand) -> Plan:
    source = View.of(x).unflatten(1, (2, out.shape[1])).permute((0, 2, 3, 1, 4, 5))
    return plan_moves(gpu, Move(View.of(out).unflatten(2, (x.shape[2], 2)), source))


def patch_im2col(gpu: Gpu, out: Operand, x: Operand, patch_size: int) -> Plan:
    images, height, width, channels = x.shape
    down, right = height // patch_size, width // patch_size
    source = View.of(x).unflatten(2, (right, patch_size)).unflatten(1, (down, patch_size))
    rows = View.of(out).unflatten(1, (patch_size, patch_size, channels))
    target = rows.unflatten(0, (images, down, right))
    return plan_moves(gpu, Move(target, source.permute((0, 1, 3, 2, 4, 5))))
