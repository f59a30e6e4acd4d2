"""What a PyTorch user can do to a Wan VAE without fastkern, and its convolutions alone."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmarks.harness import peers
from benchmarks.harness.timers import Call

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _with_channels_last_weights(vae: nn.Module) -> nn.Module:
    vae = copy.deepcopy(vae)
    for module in vae.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            module.to(memory_format=_FORMATS[module.weight.ndim])
    return vae


def _causal_conv(conv: Any, x: Tensor, cache: Tensor | None = None) -> Tensor:
    """Leaves the spatial padding to cuDNN."""
    left, _, top, _, history, _ = conv._padding
    parts = [cache, x] if history and cache is not None else [x]
    parts = [part.movedim(1, 4) for part in parts]
    if missing := history - sum(part.shape[1] for part in parts[:-1]):
        parts.insert(0, x.new_zeros(len(x), missing, *parts[0].shape[2:]))
    frames = torch.cat(parts, 1) if history else parts[0].contiguous()
    return F.conv3d(frames.movedim(4, 1), conv.weight, conv.bias, conv.stride, (0, top, left))


def _norm(x: Tensor, gamma: Tensor) -> Tensor:
    return F.rms_norm(x.movedim(1, -1), (len(gamma),), gamma.flatten(), 1e-24).movedim(-1, 1)


def _norm_and_silu(x: Tensor, gamma: Tensor) -> Tensor:
    return F.silu(_norm(x, gamma))


def _compiled_norm_and_silu(x: Tensor, gamma: Tensor) -> Tensor:
    return peers.compiled(_norm_and_silu, (x,))(x, gamma)


def channels_last(vae: nn.Module, compiles_norms: bool = False) -> nn.Module:
    """A copy that stays channels-last throughout."""
    vae = _with_channels_last_weights(vae)
    for name, module in vae.named_modules():
        kind = type(module).__name__
        if kind.endswith("CausalConv3d"):
            module.forward = functools.partial(_causal_conv, module)
        elif kind.endswith("RMS_norm"):
            # SiLU follows every norm but that of the attention.
            is_fused = compiles_norms and not name.endswith(".norm")
            norm = _compiled_norm_and_silu if is_fused else _norm
            module.forward = functools.partial(norm, gamma=module.gamma)
        elif kind.endswith("Upsample"):
            module.forward = functools.partial(F.interpolate, scale_factor=2, mode="nearest")
        elif kind == "SiLU" and compiles_norms:
            module.forward = lambda x: x
    return vae


def compiled(vae: nn.Module) -> nn.Module:
    """A copy with channels-last weights and a compiled decoder."""
    torch.compiler.reset()
    vae = _with_channels_last_weights(vae)
    vae.decoder.compile(dynamic=False)
    return vae


class Convolutions(TorchFunctionMode):
    """Records the convolutions of a call, without their biases. Inputs of one shape are shared."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[functools.partial[Tensor]] = []
        self._inputs: dict[torch.Size, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.conv2d, torch.conv3d):
            x, weight, settings = args[0], args[1], args[3:]
            x = self._inputs.setdefault(x.shape, x.contiguous(memory_format=_FORMATS[x.ndim]))
            self.calls.append(functools.partial(function, x, weight, None, *settings, **kwargs))
        return function(*args, **kwargs)


def convolutions_alone(call: Call) -> Call:
    with Convolutions() as recorded:
        call()

    def replay() -> None:
        for convolution in recorded.calls:
            convolution()

    return replay
