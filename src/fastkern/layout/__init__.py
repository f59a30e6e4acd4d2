"""Layout changes around a video VAE's convolutions."""

from fastkern.layout.channels_last import (
    ConvInput,
    avg_pool3d_channels_ndhwc,
    causal_conv3d_ndhwc,
    conv_input_ndhwc,
)
from fastkern.layout.ops import (
    add_bias_ncdhw,
    avg_pool3d_channels,
    channel_to_space3d,
    ncdhw_quantize_fp8_static_ndhwc,
    ncdhw_to_blc,
    ndhwc_to_ncdhw,
    ndhwc_to_ncdhw_add,
    ndhwc_to_ncdhw_bias,
    pack_causal_cache3_nhwc,
    patch_im2col,
    time_unshuffle2,
    update_cache2_ncdhw,
    upsample2x_quantize_fp8_static_nhwc,
)

# FlashRT's names. They take every dtype too.
add_bias_ncdhw_bf16 = add_bias_ncdhw
avg_pool3d_channels_bf16 = avg_pool3d_channels
channel_to_space3d_bf16 = channel_to_space3d
ncdhw_quantize_fp8_static_ndhwc_bf16 = ncdhw_quantize_fp8_static_ndhwc
ncdhw_to_blc_bf16 = ncdhw_to_blc
ndhwc_to_ncdhw_bf16 = ndhwc_to_ncdhw
ndhwc_to_ncdhw_add_bf16 = ndhwc_to_ncdhw_add
ndhwc_to_ncdhw_bias_bf16 = ndhwc_to_ncdhw_bias
pack_causal_cache3_nhwc_bf16 = pack_causal_cache3_nhwc
patch_im2col_bf16 = patch_im2col
time_unshuffle2_bf16 = time_unshuffle2
update_cache2_ncdhw_bf16 = update_cache2_ncdhw
upsample2x_quantize_fp8_static_nhwc_bf16 = upsample2x_quantize_fp8_static_nhwc

__all__ = [
    "ConvInput",
    "add_bias_ncdhw",
    "add_bias_ncdhw_bf16",
    "avg_pool3d_channels",
    "avg_pool3d_channels_bf16",
    "avg_pool3d_channels_ndhwc",
    "causal_conv3d_ndhwc",
    "channel_to_space3d",
    "channel_to_space3d_bf16",
    "conv_input_ndhwc",
    "ncdhw_quantize_fp8_static_ndhwc",
    "ncdhw_quantize_fp8_static_ndhwc_bf16",
    "ncdhw_to_blc",
    "ncdhw_to_blc_bf16",
    "ndhwc_to_ncdhw",
    "ndhwc_to_ncdhw_add",
    "ndhwc_to_ncdhw_add_bf16",
    "ndhwc_to_ncdhw_bf16",
    "ndhwc_to_ncdhw_bias",
    "ndhwc_to_ncdhw_bias_bf16",
    "pack_causal_cache3_nhwc",
    "pack_causal_cache3_nhwc_bf16",
    "patch_im2col",
    "patch_im2col_bf16",
    "time_unshuffle2",
    "time_unshuffle2_bf16",
    "update_cache2_ncdhw",
    "update_cache2_ncdhw_bf16",
    "upsample2x_quantize_fp8_static_nhwc",
    "upsample2x_quantize_fp8_static_nhwc_bf16",
]
