"""diffusers' Wan and Qwen-Image VAEs under `patch_wan_vae`.

A case is named by its model and direction, and by the video's frames x height x width. `cut` has
one residual block less in each stage, and `tiny` also has few channels.
"""

from __future__ import annotations

import copy
import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import vae_peers
from benchmarks.harness import errors
from benchmarks.harness.case import COMPILED, FLOOR, Binder, Calls, Inputs, Unsupported, find_op
from benchmarks.harness.errors import Errors, Truth
from benchmarks.models import common

_WAN_22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
_WAN_22 |= {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
_MODELS = {
    "wan21": ("AutoencoderKLWan", {}),
    "wan22": ("AutoencoderKLWan", _WAN_22),
    "qwen_image": ("AutoencoderKLQwenImage", {}),
}
_CUTS = {
    "": {},
    "cut": {"num_res_blocks": 1},
    "tiny": {"num_res_blocks": 1, "base_dim": 8, "decoder_base_dim": 16, "z_dim": 4},
}
_WAN_OPS = ("wan21_decode", "wan22_decode", "wan21_encode", "wan22_encode")
_USUAL_SIZE = "17x480x832"
_FP32_ERROR = 1e-5


class Vae(common.Model):
    libraries, runs_on = ("diffusers",), "layout"

    @property
    def decodes(self) -> bool:
        return self.op.endswith("decode")

    @property
    def bytes_moved(self) -> int:
        return 3 * math.prod(self.size) * self.dtype.itemsize

    @property
    def rates(self) -> dict[str, float]:
        return {"frames/s": self.size[0]}

    def inputs(self, device: torch.device) -> Inputs:
        find_op("integrations.diffusers", "patch_wan_vae")
        name, config = _MODELS[self.op.rpartition("_")[0]]
        cls = getattr(importlib.import_module("diffusers"), name)
        with torch.random.fork_rng([device] * (device.type == "cuda")), device:
            torch.manual_seed(0)
            vae = cls(**config | _CUTS[self.variant])
        # diffusers' own `to` warns of modules to keep in fp32, of which these models have none.
        nn.Module.to(vae, self.dtype).eval().requires_grad_(False)
        frames, height, width = self.size
        if not self.decodes:
            return self.normal(device, 1, 3, frames, height, width).clamp(-1, 1), vae
        scale = vae.spatial_compression_ratio
        latents = (frames + 3) // 4, height // scale, width // scale
        return self.normal(device, 1, vae.z_dim, *latents), vae

    def call(self, vae: Any, x: Tensor) -> Tensor:
        with torch.no_grad():
            return vae.decode(x).sample if self.decodes else vae.encode(x).latent_dist.mean

    def _bind(self, prepare: Callable[[nn.Module], nn.Module], inputs: Inputs) -> Calls:
        x, vae = inputs
        return common.whole(functools.partial(self.call, prepare(vae), x))

    def truth(self, inputs: Inputs) -> Truth:
        (x, vae), wide = inputs, torch.float64 if self.dtype == torch.float32 else torch.float32
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = self.call(nn.Module.to(copy.deepcopy(vae), wide), x.to(wide))
        return common.exact(exact, self.dtype)

    @property
    def max_error(self) -> float:
        return _FP32_ERROR if self.dtype == torch.float32 else 0.1

    @property
    def tolerance(self) -> str:
        return super().tolerance if self.dtype == torch.float32 else "the stock model's error"

    def tolerance_used(self, found: Errors, inputs: Inputs, truth: Truth) -> float:
        if self.dtype == torch.float32:
            return super().tolerance_used(found, inputs, truth)
        stock = errors.measure(self.eager(inputs).allocating(), truth)
        return found.relative_l2 / min(stock.relative_l2, self.max_error)

    def ours(self, inputs: Inputs) -> Calls:
        patch = find_op("integrations.diffusers", "patch_wan_vae")
        return self._bind(lambda vae: patch(copy.deepcopy(vae)), inputs)

    def eager(self, inputs: Inputs) -> Calls:
        return self._bind(lambda vae: vae, inputs)

    def peers(self) -> dict[str, Binder]:
        return {
            "channels-last": functools.partial(self._bind, vae_peers.channels_last),
            COMPILED: self._compiled,
            "channels-last, norms compiled": self._compiled_norms,
        }

    def _compiled(self, inputs: Inputs) -> Calls:
        # It takes minutes for each size.
        if not self.decodes or self.key != (f"{self.op} {_USUAL_SIZE}",):
            raise Unsupported
        return self._bind(vae_peers.compiled, inputs)

    def _compiled_norms(self, inputs: Inputs) -> Calls:
        if not inputs[0].is_cuda:
            raise Unsupported
        return self._bind(lambda vae: vae_peers.channels_last(vae, compiles_norms=True), inputs)

    def yardsticks(self) -> dict[str, Binder]:
        return {FLOOR: self._convolutions}

    def _convolutions(self, inputs: Inputs) -> Calls:
        """The stock model's, channels-last and without their biases."""
        whole = self._bind(vae_peers.channels_last, inputs).allocating
        return common.whole(vae_peers.convolutions_alone(whole))


class Gpu(common.OnGpu):
    """A video VAE with fewer blocks, on a GPU."""

    case, params = Vae, (tuple(f"{op} 9x480x832 cut" for op in _WAN_OPS[:3]),)


class Cpu(common.OnCpu):
    """A tiny video VAE by the portable path, on a machine without a GPU."""

    case, params = Vae, (("wan21_decode 9x16x16 tiny fp32", "wan22_encode 9x64x96 tiny fp32"),)


def compare_cases(full: bool, on_gpu: bool) -> list[Vae]:
    if not on_gpu:
        return [Vae(f"{op} 9x32x32 tiny fp32") for op in _WAN_OPS]
    sizes = (_USUAL_SIZE, "17x720x1280", "81x480x832") if full else (_USUAL_SIZE,)
    videos = [Vae(f"{op} {size}") for size in sizes for op in _WAN_OPS]
    return [*videos, Vae("qwen_image_decode 1x1024x1024"), Vae("qwen_image_encode 1x1024x1024")]
