"""One small call of each op, with its reference, for `python -m fastkern`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkern import activation, codec, layout, mamba3, pruning
from fastkern.codec.reference import packed_linear
from fastkern.pruning import reference


class Trial(NamedTuple):
    name: str
    call: Callable[..., Any]
    reference: Callable[..., Any]
    """It gets the same arguments in float64."""
    arguments: tuple[Any, ...]


def _rank(matrices: Tensor) -> Tensor:
    return reference.matrix_rank(matrices, 0.0, None)


def _pruned(visual: Tensor, attention: Tensor, raters: Tensor) -> Tensor:
    rated = attention * raters[..., None]
    ranks = reference.matrix_rank(rated, 0.0, raters)
    targets = reference.assign_tokens(visual, rated, ranks, 0.5, 0.5, 0.5, 5)
    return reference.merge_tokens(visual, targets)[targets == torch.arange(visual.shape[1])]


def _linear(layer: codec.QuantizedLinear, x: Tensor) -> Tensor:
    wide = layer.packed._replace(codebooks=layer.codebooks.double())
    return packed_linear(x, *wide, layer.bias)


def _step(mixer: mamba3.Mamba3Mixer, u: Tensor) -> Any:
    return mixer.step(u[:, 0], mixer(u)[1])


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape).half()


def trials() -> Iterator[Trial]:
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
            "channel_to_space3d": (video, 2, 1, 2, 1, False),
            "avg_pool3d_channels": (video, 16, 2, 2, 4),
        },
        codec: {"decode": linear.packed[:3], "fwht": (x, 1 / 16)},
        pruning: {"sparse_vision_attn": (tokens, text, torch.randint(40, (2, 9)))},
    }
    for family, ops in families.items():
        for op, arguments in ops.items():
            name = f"{family.__name__.removeprefix('fastkern.')}.{op}"
            yield Trial(name, getattr(family, op), getattr(family.reference, op), arguments)
    yield Trial(
        "pruning.sketch_rank", pruning.sketch_rank, _rank, (attention[:, torch.arange(6) % 4],)
    )
    yield Trial(
        "pruning.estimate_prune_counts",
        pruning.estimate_prune_counts,
        lambda matrices, count: (count - _rank(matrices)) // 2,
        (attention, 40),
    )
    yield Trial(
        "pruning.prune_visual_tokens",
        pruning.prune_visual_tokens,
        _pruned,
        (tokens, attention, raters),
    )
    yield Trial(
        "pruning.pack_varlen_batch",
        lambda *rows: pruning.pack_varlen_batch(rows),
        lambda *rows: torch.cat(rows),
        (x, x[:1]),
    )
    yield Trial("codec.QuantizedLinear", codec.QuantizedLinear.forward, _linear, (linear, x))
    mixer = mamba3.Mamba3Mixer(32, d_state=32, headdim=32, dtype=torch.float16)
    for name, call in (("Mamba3Mixer", mamba3.Mamba3Mixer.forward), ("Mamba3Mixer.step", _step)):
        yield Trial(f"mamba3.{name}", call, call, (mixer, tokens))
