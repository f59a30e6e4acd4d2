"""The vision-language models that can be pruned, and their queries and keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

# By `config.model_type`. The first SmolVLM is an Idefics3.
_DECODER_NAMES = {
    "llava": "language_model",
    "llava_next": "language_model",
    "qwen2_5_vl": "language_model",
    "idefics3": "text_model",
    "smolvlm": "text_model",
}
# Their queries and keys are a norm, a projection and a rotation, as `project` assumes.
_DECODER_TYPES = ("llama", "mistral", "qwen2", "qwen2_5_vl_text")
_IMAGE_ARGUMENTS = ("pixel_values", "pixel_values_videos", "image_hidden_states")

Rotary = tuple[Tensor, Tensor]


def find_parts(model: nn.Module) -> tuple[Any, Any]:
    """Returns the module that puts the images into the prompt, and its decoder."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        name = _DECODER_NAMES.get(getattr(getattr(module, "config", None), "model_type", ""))
        children = dict(module.named_children())
        if name in children:
            return module, children[name]
    raise TypeError(
        f"model must be a LLaVA, LLaVA-NeXT, Qwen2.5-VL or SmolVLM, got {type(model).__name__}"
    )


def check_decoder(decoder: Any) -> None:
    config = decoder.config
    if config.model_type not in _DECODER_TYPES:
        raise TypeError(
            f"model's decoder must be a Llama, Mistral or Qwen2, got {type(decoder).__name__}"
        )
    if len(decoder.layers) < 2:
        raise ValueError(f"model's decoder must have at least 2 layers, got {len(decoder.layers)}")
    if config._attn_implementation not in ("sdpa", "eager"):
        raise ValueError(
            f"model's decoder must use 'sdpa' or 'eager' attention, got "
            f"{config._attn_implementation!r}; call model.set_attn_implementation('sdpa')"
        )
    window = getattr(config, "sliding_window", None)
    if window and "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"]):
        raise ValueError(
            f"model's decoder must attend to all tokens, got a sliding window of {window}"
        )
    if decoder.training and decoder.gradient_checkpointing:
        raise ValueError(
            "token pruning cannot run with gradient checkpointing; turn one of them off"
        )


def has_images(arguments: dict[str, Any]) -> bool:
    """Whether a forward call brings images or video, as pixels or already encoded."""
    encoded = arguments.get("mm_encoder_outputs")
    images = [*encoded.values()] if isinstance(encoded, dict) else [encoded]
    images += [arguments.get(name) for name in _IMAGE_ARGUMENTS]
    return any(image is not None for image in images)


def find_visual_tokens(model: Any, input_ids: Tensor | None, embeds: Tensor) -> Tensor:
    """Marks the placeholders that the model replaces with images or video: bool `(batch, S)`."""
    candidates = [model.config.image_token_id, getattr(model.config, "video_token_id", None)]
    ids = [int(token) for token in candidates if token is not None]
    if input_ids is not None:
        return torch.stack([input_ids == token for token in ids]).any(0)
    placeholders = model.get_input_embeddings()(torch.tensor(ids, device=embeds.device))
    return torch.stack([(embeds == row).all(-1) for row in placeholders]).any(0)


def project(layer: Any, projection: nn.Module, hidden: Tensor, rotary: Rotary) -> Tensor:
    """Returns a layer's queries or keys for its input `hidden`: `(batch, heads, S, head_dim)`."""
    projected = projection(layer.input_layernorm(hidden))
    heads: Tensor = projected.unflatten(-1, (-1, layer.self_attn.head_dim)).transpose(1, 2)
    cos, sin = (table[:, None] for table in rotary)
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat([-second, first], dim=-1) * sin
