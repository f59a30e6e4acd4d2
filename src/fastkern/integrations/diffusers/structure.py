"""What the fused layers assume of the stock ones, and a check of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import diffusers
from diffusers.models.autoencoders import autoencoder_kl_qwenimage, autoencoder_kl_wan
from torch import nn

from fastkern.integrations.diffusers import hooks
from fastkern.layout.checks import MAX_GROUP_SIZE

# Qwen-Image's classes are copies of Wan's, under another prefix.
_KINDS: dict[type, str] = {
    **{cls: cls.__name__ for cls in (nn.Conv2d, nn.Dropout, nn.Identity, nn.SiLU, nn.ZeroPad2d)},
    **{
        cls: name.removeprefix("Wan").removeprefix("QwenImage")
        for source in (autoencoder_kl_wan, autoencoder_kl_qwenimage)
        for name, cls in vars(source).items()
        if isinstance(cls, type) and cls.__module__ == source.__name__
    },
}

_CONVOLUTION = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
_SETTINGS = {
    "CausalConv3d": (*_CONVOLUTION, "_padding"),
    "Conv2d": _CONVOLUTION,
    "RMS_norm": ("channel_first", "bias"),
    "Resample": ("mode",),
    "Upsample": ("scale_factor", "mode"),
    "ZeroPad2d": ("padding",),
}
_PARAMETERS = {
    "CausalConv3d": ["weight", "bias"],
    "Conv2d": ["weight", "bias"],
    "RMS_norm": ["gamma"],
}

Layer = tuple[Any, ...]
"""A kind, and the values of its `_SETTINGS`."""


def _causal(kernel: tuple[int, ...], padding: tuple[int, ...], stride: int = 1) -> Layer:
    return "CausalConv3d", kernel, (stride, 1, 1), (0, 0, 0), (1, 1, 1), 1, "zeros", padding


def _conv2d(kernel: int, stride: int, padding: int) -> Layer:
    return "Conv2d", (kernel, kernel), (stride, stride), (padding, padding), (1, 1), 1, "zeros"


_CONV = [_causal((3, 3, 3), (1, 1, 1, 1, 2, 0))]
_NORM, _SILU = [("RMS_norm", True, 0.0)], [("SiLU",)]
_BLOCK, _ATTENTION = [("ResidualBlock",)], [("AttentionBlock",)]
_UP = [("Resample", "upsample2d"), ("Resample", "upsample3d")]
_DOWN = [("Resample", "downsample2d"), ("Resample", "downsample3d")]
_CODER = {"conv_in": _CONV, "mid_block": [("MidBlock",)], "norm_out": _NORM}
_CODER |= {"nonlinearity": _SILU, "conv_out": _CONV}
_UPSAMPLER = {
    "resample.0": [("Upsample", (2.0, 2.0), "nearest-exact")],
    "resample.1": [_conv2d(3, stride=1, padding=1)],
}
_DOWNSAMPLER = {
    "resample.0": [("ZeroPad2d", (0, 1, 0, 1))],
    "resample.1": [_conv2d(3, stride=2, padding=0)],
}

# What each child of a layer may be. The items of a `ModuleList` share its name.
_CHILDREN: dict[Layer, dict[str, Any]] = {
    ("Encoder3d",): _CODER
    | {"down_blocks": [*_BLOCK, *_ATTENTION, *_DOWN, ("ResidualDownBlock",)]},
    ("Decoder3d",): _CODER | {"up_blocks": [("UpBlock",), ("ResidualUpBlock",)]},
    ("MidBlock",): {"resnets": _BLOCK, "attentions": _ATTENTION},
    ("UpBlock",): {"resnets": _BLOCK, "upsamplers": _UP},
    ("ResidualUpBlock",): {"resnets": _BLOCK, "upsampler": _UP, "avg_shortcut": [("DupUp3D",)]},
    ("ResidualDownBlock",): {
        "resnets": _BLOCK,
        "downsampler": _DOWN,
        "avg_shortcut": [("AvgDown3D",)],
    },
    ("ResidualBlock",): {
        "norm1": _NORM,
        "conv1": _CONV,
        "norm2": _NORM,
        "conv2": _CONV,
        "nonlinearity": _SILU,
        "dropout": [("Dropout",)],
        "conv_shortcut": [("Identity",), _causal((1, 1, 1), (0,) * 6)],
    },
    ("AttentionBlock",): {
        "norm": _NORM,
        "to_qkv": [_conv2d(1, stride=1, padding=0)],
        "proj": [_conv2d(1, stride=1, padding=0)],
    },
    _UP[0]: _UPSAMPLER,
    _UP[1]: _UPSAMPLER | {"time_conv": [_causal((3, 1, 1), (0, 0, 0, 0, 2, 0))]},
    _DOWN[0]: _DOWNSAMPLER,
    _DOWN[1]: _DOWNSAMPLER | {"time_conv": [_causal((3, 1, 1), (0,) * 6, stride=2)]},
}
# The last block of an encoder or a decoder does not resample.
_OPTIONAL = {"upsamplers", "upsampler", "downsampler", "avg_shortcut"}


def kind(module: nn.Module) -> str:
    """Its class's name without the model's prefix, or in full for a class that is not known."""
    cls = type(module)
    return _KINDS.get(cls) or f"{cls.__module__}.{cls.__name__}"


def _children(module: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    """Each child with its role and its name. Containers give their items."""
    for name, child in module.named_children():
        if type(child) not in (nn.ModuleList, nn.Sequential):
            yield name, name, child
            continue
        for index, item in child.named_children():
            role = name if type(child) is nn.ModuleList else f"{name}.{index}"
            yield role, f"{name}.{index}", item


def _show(layer: Layer) -> str:
    name, *values = layer
    settings = map("{}={!r}".format, _SETTINGS.get(name, ()), values)
    return f"{name}({', '.join(settings)})"


def _unknown(path: str, expected: object, got: object) -> ValueError:
    return ValueError(
        f"{path} must {expected}, got {got}; patch_wan_vae does not know this layer "
        f"(diffusers {diffusers.__version__})"
    )


def _check(path: str, module: nn.Module, allowed: list[Layer]) -> None:
    name = kind(module)
    settings = (getattr(module, setting, None) for setting in _SETTINGS.get(name, ()))
    # A tensor in place of a number must not take part in the comparison.
    layer = (name, *("a parameter" if isinstance(v, nn.Parameter) else v for v in settings))
    if layer not in allowed:
        raise _unknown(path, f"be {' or '.join(map(_show, allowed))}", _show(layer))
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    if set(dict(tensors)) != set(expected := _PARAMETERS.get(name, [])):
        raise _unknown(path, f"hold the tensors {expected}", list(dict(tensors)))
    if name == "RMS_norm" and module.scale != dict(tensors)["gamma"].numel() ** 0.5:
        raise _unknown(path, "scale by the root of its channels", module.scale)
    if name == "AvgDown3D" and module.group_size not in range(MAX_GROUP_SIZE + 1):
        raise _unknown(path, f"average at most {MAX_GROUP_SIZE} values", module.group_size)

    roles, children = _CHILDREN.get(layer, {}), list(_children(module))
    found = {role for role, _, _ in children}
    if not roles.keys() - _OPTIONAL <= found <= roles.keys():
        raise _unknown(path, f"have the children {sorted(roles)}", sorted(found))
    for role, own_name, child in children:
        _check(f"{path}.{own_name}", child, roles[role])
        check_unchanged(child, f"{path}.{own_name}")


def check(path: str, coder: nn.Module, expected_kind: str) -> None:
    """Raises ValueError unless the fused layers compute what this encoder or decoder does."""
    _check(path, coder, [(expected_kind,)])


def check_unchanged(module: nn.Module, path: str = "") -> None:
    """Runs at each call too, because a model may gain an adapter or a hook after the patch."""
    if type(module) not in _KINDS:
        raise ValueError(
            f"a patched VAE must hold only diffusers' own layers, got {kind(module)}; "
            f"call unpatch_wan_vae"
        )
    if hooks.has_other_hooks(module):
        raise ValueError(
            f"{path or type(module).__name__} has a hook or a replaced forward, which a patched "
            f"VAE would skip; remove it, or use the VAE without patch_wan_vae"
        )
