"""Tiny random vision-language models with their real image processors."""

import importlib

import numpy as np
import pytest
import torch

transformers = pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")

KINDS = ["llava", "llava_next", "qwen2_5_vl", "idefics3", "smolvlm"]
PAD, IMAGE, VIDEO, VISION_START = range(4)
KEEP = {0: 0.6, 2: 0.3}
_TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": PAD,
    "bos_token_id": None,
    "eos_token_id": None,
    # Large enough for attention to differ between tokens.
    "initializer_range": 0.2,
}
# With no layer to mix them, a visual token depends on its own pixels alone.
_VISION = {"hidden_size": 16, "num_hidden_layers": 0, "num_attention_heads": 2, "patch_size": 4}
_PINPOINTS = [[16, 32], [32, 16], [32, 32]]


def _config(kind, text):
    text = _TEXT | text
    if kind in ("idefics3", "smolvlm"):
        config = transformers.CONFIG_MAPPING[kind]
        vision = _VISION | {"image_size": 24}
        return config(
            text_config=text, vision_config=vision, image_token_id=IMAGE, pad_token_id=PAD
        )
    if kind == "qwen2_5_vl":
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        vision = {"depth": 0, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}
        return transformers.Qwen2_5_VLConfig(
            text_config=text | {"rope_parameters": rope},
            vision_config=vision | {"patch_size": 4, "window_size": 16},
            image_token_id=IMAGE,
            video_token_id=VIDEO,
            vision_start_token_id=VISION_START,
        )
    vision = _VISION | {"model_type": "clip_vision_model", "image_size": 16, "num_hidden_layers": 1}
    common = {"vision_config": vision, "image_token_index": IMAGE, "vision_feature_layer": -2}
    if kind == "llava":
        return transformers.LlavaConfig(text_config={"model_type": "llama"} | text, **common)
    text = {"model_type": "mistral", "sliding_window": None} | text
    return transformers.LlavaNextConfig(text_config=text, image_grid_pinpoints=_PINPOINTS, **common)


def make_model(kind, attention="sdpa", device="cpu", **text):
    torch.manual_seed(0)
    build = transformers.AutoModelForImageTextToText.from_config
    return build(_config(kind, text), attn_implementation=attention).to(device).eval()


def image_processor(kind, **options):
    """Those that need no torchvision."""
    square = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}} | options
    if kind == "llava":
        return transformers.LlavaImageProcessorPil(**square)
    if kind == "llava_next":
        return transformers.LlavaNextImageProcessorPil(image_grid_pinpoints=_PINPOINTS, **square)
    if kind == "qwen2_5_vl":
        size = {"shortest_edge": 64, "longest_edge": 4096}
        return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4)
    name = "Idefics3ImageProcessorPil" if kind == "idefics3" else "SmolVLMImageProcessorPil"
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
    # In transformers 5.17 the top-level names ask for torchvision all the same.
    module = importlib.import_module(f"transformers.models.{kind}.image_processing_pil_{kind}")
    return getattr(module, name)(**sizes | options)


def noise(width, height, seed=0):
    pixels = np.random.default_rng([width, height, seed]).integers(0, 256, (height, width, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def words(count, seed=0):
    return np.random.default_rng([count, seed]).integers(4, 64, count).tolist()


ONE_IMAGE = [words(3), noise(40, 24), words(7)]
TWO_IMAGES = [words(2), noise(32, 32), words(1), noise(24, 48), words(5)]
NO_IMAGE = [words(9)]
MIXED = [ONE_IMAGE, TWO_IMAGES, NO_IMAGE]


def _pixels(model, images, processor):
    """The image arguments for a list of each item's images."""
    kind = model.config.model_type
    if kind not in ("idefics3", "smolvlm"):
        images = [image for item in images for image in item]
    pixels = (processor or image_processor(kind))(images, return_tensors="pt")
    return dict(pixels.to(model.device, dtype=model.dtype))


def image_features(model, image, processor=None):
    pixels = _pixels(model, [[image]], processor)
    return torch.cat([*model.model.get_image_features(**pixels, return_dict=True).pooler_output])


def make_inputs(model, prompts, side="left", processor=None):
    """A batch as a processor makes it. A prompt is a list of images and of lists of token ids."""
    rows, images = [[] for _ in prompts], [[] for _ in prompts]
    for row, item_images, prompt in zip(rows, images, prompts, strict=True):
        for part in prompt:
            if isinstance(part, list):
                row += part
            else:
                row += [VISION_START] + [IMAGE] * len(image_features(model, part, processor))
                item_images.append(part)
    rows = [torch.tensor(row, device=model.device) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, PAD, side)
    inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    if model.config.model_type == "qwen2_5_vl":
        inputs["mm_token_type_ids"] = (ids == IMAGE).int()
    if any(images):
        inputs |= _pixels(model, [item for item in images if item], processor)
    return inputs


def generate(model, inputs, tokens=4, **options):
    """Greedy, with the logits and the cache."""
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False} | options
    return model.generate(**inputs, max_new_tokens=tokens, suppress_tokens=[0, 1, 2, 3], **options)


CACHE = (
    "cache"
    if hasattr(transformers.modeling_outputs, "MultimodalCausalLMOutputWithPast")
    else "past_key_values"
)


def cache_of(output):
    return getattr(output, CACHE)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
