"""The video-VAE layout ops: their cases.

A case is named by its op, the size B x C x T x H x W of its input video, and any factors.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.cases import layout_causal_conv, layout_conv_input, layout_peers
from benchmarks.harness.case import DTYPES, FLOOR, Binder, Calls, Case, Inputs, choose, find_op
from benchmarks.harness.errors import Errors, Truth, share

OPS = (*layout_peers.EAGER, layout_conv_input.OP, layout_causal_conv.OP)
_POOL, _POOL_NDHWC = _POOLS = "avg_pool3d_channels", "avg_pool3d_channels_ndhwc"
_SCALE = 1 / 32

_SIZES = ("1x64x4x32x32", "1x320x17x32x32", "1x512x4x64x64", "1x12x16x240x53")
GPU_CASES = (
    *(f"{op} {size}" for op in OPS[:4] for size in _SIZES),
    "pack_causal_cache3_nhwc 1x64x1x32x32",
    "pack_causal_cache3_nhwc 1x256x1x88x160",
    # Output channels, temporal factor, spatial factor, repeats, first chunk.
    "channel_to_space3d 1x64x1x32x32 16,1,2,1,0",
    "channel_to_space3d 1x64x4x16x16 8,2,2,1,1",
    "channel_to_space3d 1x1024x1x44x80 1024,2,2,8,1",
    "channel_to_space3d 1x1024x2x88x160 1024,2,2,8,0",
    "channel_to_space3d 1x1024x4x176x320 512,1,2,2,0",
    *(f"{op} {size}" for op in OPS[6:9] for size in _SIZES[:3:2]),
    "update_cache2_ncdhw 1x64x1x32x32",
    "update_cache2_ncdhw 1x512x4x64x64",
    # Output channels, temporal factor, spatial factor, group size.
    "avg_pool3d_channels 1x64x1x32x32 128,2,2,4",
    "avg_pool3d_channels 1x320x4x88x160 640,2,2,4",
    "upsample2x_quantize_fp8_static_nhwc 1x64x1x32x32",
    "upsample2x_quantize_fp8_static_nhwc 1x1024x1x88x160",
    "patch_im2col 2x3x1x224x224",
    "patch_im2col 64x3x1x224x224",
    f"{_POOL_NDHWC} 1x160x4x240x416 160,1,2,4",
    f"{_POOL_NDHWC} 1x320x4x88x160 640,2,2,4",
    *layout_conv_input.GPU_CASES,
    *layout_causal_conv.GPU_CASES,
)
_CPU_FACTORS = {"channel_to_space3d": " 8,2,2,4,1", _POOL: " 32,2,2,4"}
CPU_CASES = (
    *(f"{op} 1x16x3x8x12{_CPU_FACTORS.get(op, '')}" for op in OPS[:12]),
    "patch_im2col 2x3x1x28x42",
    f"{_POOL_NDHWC} 1x16x3x8x12 32,2,2,4",
    *layout_conv_input.CPU_CASES,
    *layout_causal_conv.CPU_CASES,
)
# Long lines at odd addresses have a kernel of their own.
ODD_LINES = "add_bias_ncdhw 1x{}x3x53x53"


class Layout(Case):
    family = "layout"

    @functools.cached_property
    def _read_and_written(self) -> tuple[int, int]:
        inputs = self.inputs(torch.device("meta"))
        written = layout_peers.EAGER[self.op](*inputs).nbytes
        if self.op == "update_cache2_ncdhw":
            return written, written
        return sum(value.nbytes for value in inputs if torch.is_tensor(value)), written

    @property
    def bytes_moved(self) -> int:
        return sum(self._read_and_written)

    def inputs(self, device: torch.device) -> Inputs:
        seeds = itertools.count()

        def new(*shape: int) -> torch.Tensor:
            return self.normal(device, *shape, seed=next(seeds))

        b, c, t, h, w = self.size
        numbers = [int(number) for number in self.variant.split(",") if number]
        return {
            "ndhwc_to_ncdhw": lambda: (new(b, t, h, w, c),),
            "ndhwc_to_ncdhw_bias": lambda: (new(b, t, h, w, c), new(c)),
            "ndhwc_to_ncdhw_add": lambda: (new(b, t, h, w, c), new(b, c, t, h, w)),
            "ncdhw_quantize_fp8_static_ndhwc": lambda: (new(b, c, t, h, w), _SCALE),
            "pack_causal_cache3_nhwc": lambda: (new(b, c, 2, h, w), new(b, c, 1, h, w)),
            "channel_to_space3d": lambda: (new(b, c, t, h, w), *numbers[:4], bool(numbers[4])),
            "add_bias_ncdhw": lambda: (new(b, c, t, h, w), new(c)),
            "update_cache2_ncdhw": lambda: (new(b, c, t, h, w), new(b, c, 2, h, w)),
            "upsample2x_quantize_fp8_static_nhwc": lambda: (new(b * t, c, h, w), _SCALE),
            "patch_im2col": lambda: (new(b * t, h, w, c),),
            _POOL_NDHWC: lambda: (new(b, t, h, w, c), *numbers),
        }.get(self.op, lambda: (new(b, c, t, h, w), *numbers))()

    def inputs_to_plan(self) -> Inputs:
        return self.inputs(torch.device("meta"))

    def truth(self, inputs: Inputs) -> Truth:
        wide = [value.double() if torch.is_tensor(value) else value for value in inputs]
        if self.op in _POOLS:
            (x, *counts), channels = inputs, 4 if self.op == _POOL_NDHWC else 1
            groups = layout_peers.pool_groups(x.movedim(channels, 1), *counts)
            # fp32 sums depend on their order, which the op defines as that of the channels.
            first, *others = groups.float().unbind(2)
            rounded = (sum(others, first) / (1 + len(others))).to(x.dtype).movedim(1, channels)
        else:
            rounded = self.eager(inputs).allocating()
        return Truth(layout_peers.EAGER[self.op](*wide), rounded.dtype, rounded=rounded)

    @property
    def tolerance(self) -> str:
        return "1 ULP from the fp32 sum" if self.op in _POOLS else "the bits of eager PyTorch"

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        return share(errors.ulp_from_rounded, 1 if self.op in _POOLS else 0)

    def ours(self, inputs: Inputs) -> Calls:
        return layout_peers.bind(find_op(self.family, self.op), self.op, inputs, takes_out=True)

    def eager(self, inputs: Inputs) -> Calls:
        return layout_peers.bind(layout_peers.EAGER[self.op], self.op, inputs, takes_out=False)

    def peers(self) -> dict[str, Binder]:
        return {name: functools.partial(bind, self.op) for name, bind in layout_peers.PEERS.items()}

    def yardsticks(self) -> dict[str, Binder]:
        return {FLOOR: self._floor, "torch.neg": self.negation}

    def _floor(self, inputs: Inputs) -> Calls:
        read, written = self._read_and_written
        if read != 2 * written:
            return self.negation(inputs)
        x, add = inputs[0], torch.add
        first, second, out = (x.new_empty(written // x.itemsize).normal_() for _ in range(3))
        return Calls(lambda: add(first, second), lambda: add(first, second, out=out))


SEVERAL_RESULTS: dict[str, type[Case]] = {
    layout_conv_input.OP: layout_conv_input.ConvInput,
    layout_causal_conv.OP: layout_causal_conv.CausalConv,
}


def named(name: str, dtype: str) -> Case:
    return SEVERAL_RESULTS.get(name.split()[0], Layout)(name, dtype)


def takes(name: str, dtype: str) -> bool:
    return dtype != "fp32" or not name.startswith(layout_causal_conv.OP)


def compare_cases(
    full: bool, on_gpu: bool, dtypes: Sequence[str] | None, *filters: Any
) -> Sequence[Case]:
    keys = itertools.product(GPU_CASES if on_gpu else CPU_CASES, DTYPES)
    cases = (named(name, dtype) for name, dtype in keys if takes(name, dtype))
    return choose(cases, dtypes or (None if full else ["bf16"]), *filters)
