"""Each layer of a Wan VAE as a function that takes the stock module and updates a `Chunk`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch.nn.functional as F
from torch import Tensor

from fastkern import layout
from fastkern.integrations.diffusers import convolutions, hooks, structure
from fastkern.integrations.diffusers.chunk import Chunk

_P = ParamSpec("_P")
_T = TypeVar("_T")
# What diffusers puts into an upsampler's slot for the first frame, which is not doubled.
_AFTER_FIRST_FRAME = "Rep"


def _layer(
    function: Callable[Concatenate[Any, Chunk, _P], _T],
) -> Callable[Concatenate[Any, Chunk, _P], _T]:
    """Runs the function in place of the module's `forward`, within its offloading hooks."""

    def run(module: Any, chunk: Chunk, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        structure.check_unchanged(module)
        weight_hooks = hooks.weight_hooks(module)
        for hook in reversed(weight_hooks):
            hook.pre_forward(module)
        result = function(module, chunk, *args, **kwargs)
        if weight_hooks:
            chunk.copy_parameters()
        for hook in weight_hooks:
            hook.post_forward(module, None)
        return result

    return run


def _is_fused(conv: Any, chunk: Chunk) -> bool:
    return chunk.fuses_convolutions and convolutions.is_faster_fused(conv, chunk.doublings)


def _advance_to(conv: Any, chunk: Chunk, **steps: Any) -> Tensor:
    """Makes a causal convolution's input, and returns the sum. cuDNN needs the cache in front."""
    if _is_fused(conv, chunk):
        return chunk.advance(**steps).sum
    return chunk.advance_behind_cache(**steps)


@_layer
def _causal_conv(conv: Any, chunk: Chunk) -> None:
    if _is_fused(conv, chunk):
        chunk.defer(conv.weight, conv.bias)
    else:
        chunk.x, chunk.bias = convolutions.causal(chunk.x, conv.weight, conv.stride[0]), conv.bias


@_layer
def _upsampling_conv(conv: Any, chunk: Chunk) -> None:
    chunk.x, chunk.bias = convolutions.upsampling(chunk.x, conv.weight), conv.bias


@_layer
def _downsampling_conv(conv: Any, chunk: Chunk) -> None:
    chunk.x, chunk.bias = convolutions.downsampling(chunk.x, conv.weight), conv.bias


@_layer
def _pointwise_conv(conv: Any, chunk: Chunk, x: Tensor) -> Tensor:
    return convolutions.pointwise(x, conv.weight, conv.bias)


@_layer
def _norm(norm: Any, chunk: Chunk, silu: bool = False, keep_sum: bool = False) -> Tensor:
    return chunk.advance(norm_weight=norm.gamma.flatten(), silu=silu, keep_sum=keep_sum).sum


@_layer
def _norm_and_silu(norm: Any, chunk: Chunk, conv: Any, keep_sum: bool = False) -> Tensor:
    return _advance_to(conv, chunk, norm_weight=norm.gamma.flatten(), silu=True, keep_sum=keep_sum)


@_layer
def _residual_block(block: Any, chunk: Chunk) -> Tensor:
    """Returns the block's input."""
    start = _norm_and_silu(block.norm1, chunk, block.conv1, keep_sum=True)
    _causal_conv(block.conv1, chunk)
    if block.dropout.training and block.dropout.p > 0:
        _norm(block.norm2, chunk, silu=True)
        chunk.x = block.dropout(chunk.x)
        _advance_to(block.conv2, chunk)
    else:
        _norm_and_silu(block.norm2, chunk, block.conv2)
    _causal_conv(block.conv2, chunk)
    is_identity = structure.kind(block.conv_shortcut) == "Identity"
    chunk.add(start if is_identity else _pointwise_conv(block.conv_shortcut, chunk, start))
    return start


@_layer
def _attention_block(block: Any, chunk: Chunk) -> None:
    start = _norm(block.norm, chunk, keep_sum=True)
    batch, frames, height, width, channels = start.shape
    tokens = chunk.x.view(batch * frames, 1, height * width, channels)
    q, k, v = _pointwise_conv(block.to_qkv, chunk, tokens).chunk(3, dim=3)
    attended = F.scaled_dot_product_attention(q, k, v).reshape(start.shape)
    chunk.x = _pointwise_conv(block.proj, chunk, attended)
    chunk.add(start)


@_layer
def _mid_block(block: Any, chunk: Chunk) -> None:
    first, *others = block.resnets
    _residual_block(first, chunk)
    for attention, resnet in zip(block.attentions, others, strict=True):
        _attention_block(attention, chunk)
        _residual_block(resnet, chunk)


def _double_frames(conv: Any, chunk: Chunk) -> None:
    """The two halves of the convolution's channels are two frames."""
    chunk.advance_behind_cache()
    _causal_conv(conv, chunk)
    assert chunk.bias is not None
    frames = chunk.x.unflatten(4, (2, -1)).movedim(4, 2)[:, :, :, :, None, :, None]
    # Each frame has its own half of the bias, so it goes in as a residual.
    biases = chunk.bias.view(2, 1, 1, 1, 1, -1).expand(frames.shape)
    chunk.x, chunk.bias, chunk.residual = frames, None, biases


@_layer
def _upsample(layer: Any, chunk: Chunk) -> None:
    if layer.mode == "upsample3d":
        if chunk.cached() is None:
            chunk.store(_AFTER_FIRST_FRAME)
        else:
            _double_frames(layer.time_conv, chunk)
    chunk.advance()
    _upsampling_conv(layer.resample[1], chunk)
    chunk.doublings += 1


@_layer
def _downsample(layer: Any, chunk: Chunk) -> None:
    chunk.advance(padding=1)
    _downsampling_conv(layer.resample[1], chunk)
    chunk.doublings -= 1
    if layer.mode != "downsample3d" or chunk.caches is None:
        return
    if chunk.cached() is None:
        chunk.store(chunk.advance().frames[:, -1:].movedim(4, 1))
    else:
        chunk.advance_behind_cache(history=1)
        _causal_conv(layer.time_conv, chunk)


def _residual_blocks(blocks: Any, chunk: Chunk) -> Tensor:
    """Returns the first one's input."""
    first, *others = blocks
    start = _residual_block(first, chunk)
    for block in others:
        _residual_block(block, chunk)
    return start


@_layer
def _up_block(block: Any, chunk: Chunk) -> None:
    for resnet in block.resnets:
        _residual_block(resnet, chunk)
    if block.upsamplers is not None:
        _upsample(block.upsamplers[0], chunk)


@_layer
def _duplicated(shortcut: Any, chunk: Chunk, x: Tensor) -> Tensor:
    """`DupUp3D`. Where the channels keep their number or halve, as in Wan 2.2, this is a view."""
    ft, fs = shortcut.factor_t, shortcut.factor_s
    repeated = x[..., None].expand(*x.shape, shortcut.repeats)
    blocks = repeated.reshape(*x.shape[:4], shortcut.out_channels, ft, fs, fs)
    spread = blocks.permute(0, 1, 5, 2, 6, 3, 7, 4)
    return spread.flatten(1, 2)[:, ft - 1 :, None] if chunk.is_first else spread


@_layer
def _residual_up_block(block: Any, chunk: Chunk) -> None:
    if block.upsampler is None:
        for resnet in block.resnets:
            _residual_block(resnet, chunk)
        return
    start = _residual_blocks(block.resnets, chunk)
    _upsample(block.upsampler, chunk)
    chunk.add(_duplicated(block.avg_shortcut, chunk, start))


@_layer
def _averaged(shortcut: Any, chunk: Chunk, x: Tensor) -> Tensor:
    counts = shortcut.out_channels, shortcut.factor_t, shortcut.factor_s, shortcut.group_size
    return x if counts[1:] == (1, 1, 1) else layout.avg_pool3d_channels_ndhwc(x, *counts)


@_layer
def _residual_down_block(block: Any, chunk: Chunk) -> None:
    first, *others = block.resnets
    shortcut = _averaged(block.avg_shortcut, chunk, _residual_block(first, chunk))
    for resnet in others:
        _residual_block(resnet, chunk)
    if block.downsampler is not None:
        _downsample(block.downsampler, chunk)
    chunk.add(shortcut)


_BLOCKS: dict[str, Callable[[Any, Chunk], object]] = {
    "AttentionBlock": _attention_block,
    "Resample": _downsample,
    "ResidualBlock": _residual_block,
    "ResidualDownBlock": _residual_down_block,
    "ResidualUpBlock": _residual_up_block,
    "UpBlock": _up_block,
}


def _run_blocks(blocks: Any, chunk: Chunk) -> None:
    for block in blocks:
        structure.check_unchanged(block)
        _BLOCKS[structure.kind(block)](block, chunk)


def _begin(
    coder: Any, x: Tensor, caches: list[Any] | None, slot: list[int] | None, doublings: int
) -> Chunk:
    if x.ndim != 5:
        raise ValueError(f"x must have shape (B, C, T, H, W), got {tuple(x.shape)}")
    fuses = convolutions.can_fuse(coder, x)
    chunk = Chunk(x.movedim(1, 4), caches, [0] if slot is None else slot, fuses, doublings)
    if not _is_fused(coder.conv_in, chunk):
        chunk.advance_behind_cache()
    _causal_conv(coder.conv_in, chunk)
    return chunk


def _end(coder: Any, chunk: Chunk) -> Tensor:
    _norm_and_silu(coder.norm_out, chunk, coder.conv_out)
    _causal_conv(coder.conv_out, chunk)
    if chunk.convolution is not None:
        return chunk.advance().frames.movedim(4, 1).contiguous()
    assert chunk.bias is not None
    return (chunk.x + chunk.bias).to(chunk.x.dtype).movedim(4, 1).contiguous()


def encode_chunk(
    encoder: Any, x: Tensor, feat_cache: list[Any] | None = None, feat_idx: list[int] | None = None
) -> Tensor:
    """Takes the place of the encoder's `forward`."""
    chunk = _begin(encoder, x, feat_cache, feat_idx, len(encoder.dim_mult) - 1)
    _run_blocks(encoder.down_blocks, chunk)
    _mid_block(encoder.mid_block, chunk)
    return _end(encoder, chunk)


def decode_chunk(
    decoder: Any,
    x: Tensor,
    feat_cache: list[Any] | None = None,
    feat_idx: list[int] | None = None,
    first_chunk: bool = False,
) -> Tensor:
    """Takes the place of the decoder's `forward`."""
    chunk = _begin(decoder, x, feat_cache, feat_idx, 0)
    chunk.is_first = first_chunk
    _mid_block(decoder.mid_block, chunk)
    _run_blocks(decoder.up_blocks, chunk)
    return _end(decoder, chunk)
