"""PyTorch's convolutions of channels-last video, without their bias, and when ours is faster.

cuDNN gets dense channels-last inputs and weights, and so transposes nothing. The model's own
weights keep their layout, which saving and offloading need, and are converted for each call.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastkern import layout
from fastkern.layout.checks import HALVES, MAX_NORMED_OUTPUTS
from fastkern.runtime import autocast

_CUDNN_TILE = 256


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major == 9


def can_fuse(coder: nn.Module, x: Tensor) -> bool:
    """Whether `causal_conv3d_ndhwc` suits this call. cuDNN has the better backward pass."""
    if x.dtype not in HALVES or not _is_hopper(x.device) or autocast.is_enabled(x.device):
        return False
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in (x, *coder.parameters())))


def is_faster_fused(conv: nn.Conv3d, doublings: int) -> bool:
    """For pictures that are `doublings` above the latents'. No size counts, so none compiles."""
    # At the latents' size our tiles are too few to fill the GPU.
    if conv.kernel_size != (3, 3, 3) or doublings == 0:
        return False
    # cuDNN wins where the channels fill its tiles, unless ours saves the norm's pass.
    return conv.out_channels <= MAX_NORMED_OUTPUTS or conv.out_channels % _CUDNN_TILE != 0


def _channels_last(weight: Tensor) -> Tensor:
    """`(O, I, T, H, W)` as a contiguous `(O, T, H, W, I)`."""
    moved = weight.movedim(1, 4)
    # A convolution along time alone first runs in the second chunk, when nothing should compile.
    if moved.is_contiguous() or weight.shape[4] == 1:
        return moved.contiguous()
    return layout.ncdhw_to_blc(weight).view(moved.shape)


def _each_frame(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """`weight` is `(O, H, W, I)`."""
    pictures, weight = x.flatten(0, 1).movedim(3, 1), weight.contiguous().movedim(3, 1)
    y = F.conv2d(pictures, weight, stride=stride, padding=padding)
    return torch.unflatten(y.movedim(1, 3), 0, x.shape[:2])


def causal(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """`x` starts with its history, unless it is a single frame that follows only zeros."""
    weight, padding = _channels_last(weight), weight.shape[4] // 2
    if x.shape[1] == 1:
        # The earlier taps would meet zeros, so this is a third of the work.
        return _each_frame(x, weight[:, -1], 1, padding)
    x, weight = x.movedim(4, 1), weight.movedim(4, 1)
    return F.conv3d(x, weight, stride=(stride, 1, 1), padding=(0, padding, padding)).movedim(1, 4)


def downsampling(x: Tensor, weight: Tensor) -> Tensor:
    """A 2-D convolution with a stride of 2 and no padding."""
    return _each_frame(x, _channels_last(weight[:, :, None])[:, 0], 2, 0)


def upsampling(x: Tensor, weight: Tensor) -> Tensor:
    """Repeats each pixel 2 by 2 times and convolves by 3 by 3. Gives `(B, T, 1, H, 2, W, 2, O)`.

    A window on the repeated picture holds only 2 by 2 different pixels. So each of the four places
    within a pixel gets a 2 by 2 kernel of summed taps, which runs on the small picture. That is 4/9
    of the work, and the repeated picture is never made.
    """
    # Along an axis these are w0, w0 + w1, w1 + w2 and w2. Place j takes those at j and 2 + j.
    sums = F.avg_pool2d(weight, 2, stride=1, padding=1, divisor_override=1)
    kernels = sums.unflatten(3, (2, 2)).unflatten(2, (2, 2)).permute(3, 5, 0, 2, 4, 1)
    y = torch.unflatten(_each_frame(x, kernels.flatten(0, 2), 1, 1), 4, (2, 2, -1))
    # Place (j, k) of pixel (h, w) is now y[:, :, h + j, w + k, j, k].
    y = y.unfold(2, 2, 1).diagonal(dim1=4, dim2=7)
    y = y.unfold(3, 2, 1).diagonal(dim1=4, dim2=7)
    return y.permute(0, 1, 2, 5, 3, 6, 4).unsqueeze(2)


def pointwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With its bias, which a matrix product adds for free."""
    return F.linear(x, weight.flatten(1), bias)
