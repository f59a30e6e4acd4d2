"""`python -m fastkern` runs each op once, and shows the path that it took and its error."""

from __future__ import annotations

import copy
import platform
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from fastkern import activation, codec, layout, mamba3, pruning

_MOST_ERROR = 0.01
Trial = tuple[Callable[..., Any], tuple[Any, ...]]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape).half()


def _trials() -> Iterator[tuple[str, Trial]]:
    """Each op with small fp16 arguments on the CPU."""
    x, video, bias = _normal(4, 256), _normal(2, 8, 2, 4, 8), _normal(8)
    channels_last, tokens, text = video.movedim(1, -1), _normal(2, 40, 32), _normal(2, 6, 32)
    linear = codec.QuantizedLinear.from_linear(torch.nn.Linear(256, 16).half(), 4, progress=False)
    attention, raters = _normal(2, 6, 40).softmax(2), pruning.select_raters(tokens, text)
    gated = "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_quick"
    families: dict[Any, dict[str, tuple[Any, ...]]] = {
        activation: dict.fromkeys(gated, (x,)) | {"silu_and_mul_quant": (x, torch.ones(1))},
        layout: {
            "ndhwc_to_ncdhw": (channels_last,),
            "ndhwc_to_ncdhw_bias": (channels_last, bias),
            "ndhwc_to_ncdhw_add": (channels_last, video),
            "add_bias_ncdhw": (video, bias),
            "ncdhw_to_blc": (video,),
            "ncdhw_quantize_fp8_static_ndhwc": (video, 0.5),
            "upsample2x_quantize_fp8_static_nhwc": (video[:, :, 0], 0.5),
            "pack_causal_cache3_nhwc": (video, video[:, :, :1]),
            "update_cache2_ncdhw": (video[:, :, :1], video),
            "time_unshuffle2": (video,),
            "channel_to_space3d": (video, 2, 1, 2),
            "avg_pool3d_channels": (video, 16, 2, 2, 4),
        },
        codec: {"decode": linear.packed[:3], "fwht": (x,)},
        pruning: {
            "sketch_rank": (attention[:, torch.arange(6) % 4],),
            "estimate_prune_counts": (attention, 40),
            "sparse_vision_attn": (tokens, text, torch.randint(40, (2, 9))),
            "prune_visual_tokens": (tokens, attention, raters),
        },
    }
    for family, ops in families.items():
        for name, arguments in ops.items():
            yield f"{family.__name__.split('.')[1]}.{name}", (getattr(family, name), arguments)
    yield "pruning.pack_varlen_batch", (lambda *rows: pruning.pack_varlen_batch(rows), (x, x[:1]))
    yield "codec.QuantizedLinear", (codec.QuantizedLinear.forward, (linear, x))
    mixer = mamba3.Mamba3Mixer(32, d_state=32, headdim=32, dtype=torch.float16)
    yield "mamba3.Mamba3Mixer", (mamba3.Mamba3Mixer.forward, (mixer, tokens))
    yield "mamba3.Mamba3Mixer.step", (lambda m, u: m.step(u[:, 0], m(u)[1]), (mixer, tokens))


def _run(trial: Trial, device: str, widen: bool) -> Tensor:
    def prepared(value: Any) -> Any:
        if not isinstance(value, Tensor | torch.nn.Module):
            return value
        value = copy.deepcopy(value).to(device)
        is_half = not isinstance(value, Tensor) or value.dtype == torch.float16
        return value.float() if widen and is_half else value

    result = trial[0](*map(prepared, trial[1]))
    first: Tensor = result[0] if isinstance(result, tuple) else result
    return first.cpu().double()


def _error(name: str, trial: Trial, device: str) -> float:
    # The packed format is fp16 by definition.
    wanted = _run(trial, "cpu", widen=name != "codec.decode")
    return float((_run(trial, device, widen=False) - wanted).norm() / wanted.norm())


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    path = "CUDA kernel" if device == "cuda" else "portable"
    say = partial(print, flush=True)
    versions = (f"{name} {_version(name)}" for name in ("fastkern", "torch", "triton"))
    say(*versions, f"Python {platform.python_version()}", sep=", ")
    say("Device:", torch.cuda.get_device_name() if device == "cuda" else platform.machine())
    say("Errors are relative L2, of fp16 input against the portable path in fp32.\n")
    failures = 0
    for name, trial in _trials():
        try:
            error = _error(name, trial, device)
            verdict = f"{error:.1e}" if error <= _MOST_ERROR else f"{error:.1e} FAILED"
        except Exception as fault:
            verdict = f"{type(fault).__name__}: {fault} FAILED"
        failures += verdict.endswith("FAILED")
        say(f"{name:44} {path:12} {verdict}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
