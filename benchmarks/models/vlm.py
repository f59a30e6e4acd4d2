"""The prefill of a vision-language model's decoder, with token pruning.

A size is the batch, the visual tokens and the text tokens. The images come already encoded.
The variant `attention` lets the raters' attention count in the scores.
"""

from __future__ import annotations

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import errors, tracks
from benchmarks.harness.case import FLOOR, STOCK, Binder, Calls, Case, Inputs, find_op
from benchmarks.harness.errors import Errors, Truth
from benchmarks.models import common

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
# LLaVA-1.5-7B and Qwen2.5-VL-7B.
_DECODERS = {
    "llava_prefill": (32, 4096, 11008, 32, 32, 32064),
    "qwen_vl_prefill": (28, 3584, 18944, 28, 4, 152064),
}
_TINY = (4, 256, 512, 2, 2, 512)
_KEEP, _KEEP_OF_FOUR = {2: 0.5, 6: 0.35, 15: 0.2}, {0: 0.5, 1: 0.35, 2: 0.2}
_IMAGE, _VIDEO, _FIRST_WORD = range(3)
_TEXT_BEFORE_IMAGE = 4


def _encoded(pixel_values: Tensor, *_: object, **__: object) -> Any:
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    return BaseModelOutputWithPooling(pooler_output=pixel_values.unbind())


def _twin(model: Any) -> Any:
    """A model with the same weights and hooks of its own."""
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared)


def _prefill(model: Any, batch: dict[str, Tensor]) -> Calls:
    return common.whole(torch.no_grad()(lambda: model(**batch, use_cache=True, logits_to_keep=1)))


def _pick(rows: Tensor, index: Tensor) -> Tensor:
    return rows.expand(len(index), -1, -1).take_along_dim(index[..., None], 1)


def _drop_given(model: Any, steps: dict[int, Tensor]) -> Any:
    """A twin that keeps the given rows after each step, and so spends nothing on choosing them."""
    twin, rotary = _twin(model), []

    def before(layer: Any, args: tuple[Tensor], kwargs: dict[str, Any]) -> Any:
        hidden, index = args[0], layer.self_attn.layer_idx
        if index == 0:
            rotary[:] = kwargs["position_embeddings"]
        if index - 1 in steps:
            hidden, *rotary[:] = (_pick(each, steps[index - 1]) for each in (hidden, *rotary))
        return (hidden,), kwargs | {"position_embeddings": tuple(rotary)}

    for layer in twin.get_decoder().layers:
        layer.register_forward_pre_hook(before, with_kwargs=True)
    return twin


@torch.no_grad()
def _fp32_logits(model: Any, batch: dict[str, Tensor], steps: dict[int, Tensor]) -> Tensor:
    """Casts one layer at a time, to need little memory."""
    decoder, ids = model.get_decoder(), batch["input_ids"]
    hidden = decoder.embed_tokens(ids).float()
    hidden[ids == _IMAGE] = batch["pixel_values"].flatten(0, 1).float()
    positions = batch["position_ids"]
    is_qwen = model.config.model_type == "qwen2_5_vl"
    rotary = decoder.rotary_emb(hidden, positions.expand(3, -1, -1) if is_qwen else positions)
    for index, layer in enumerate(decoder.layers):
        # Without a mask, SDPA would build the whole matrix for grouped heads in fp32.
        causal = ids.new_ones(1, 1, hidden.shape[1], hidden.shape[1], dtype=torch.bool).tril()
        layer = copy.deepcopy(layer).float()
        hidden = layer(hidden, attention_mask=causal, position_embeddings=tuple(rotary))
        if index in steps:
            hidden, *rotary = (_pick(each, steps[index]) for each in (hidden, *rotary))
    return decoder.norm(hidden[:, -1:]) @ model.lm_head.weight.float().T


class Prefill(common.Model):
    """The truth keeps the tokens that fastkern says it kept, as rounding may change the choice.

    The stock model computes something else, so it is a yardstick. The floor drops the same tokens
    without choosing them.
    """

    libraries, runs_on = ("transformers",), "pruning"
    tolerance = "twice the floor's relative L2"
    max_error = 0.0

    @property
    def _sizes(self) -> dict[str, int]:
        sizes = _TINY if "tiny" in self.variant else _DECODERS[self.op]
        cut = {"num_hidden_layers": 4} if "layers=4" in self.variant else {}
        return dict(zip(_SIZES, sizes, strict=True)) | cut

    @property
    def bytes_moved(self) -> int:
        """The stock model's cache."""
        layers, width, _, heads, key_heads, _ = self._sizes.values()
        batch, visual, text = self.size
        return (
            2 * layers * batch * (visual + text) * width * key_heads // heads * self.dtype.itemsize
        )

    @property
    def rates(self) -> dict[str, float]:
        batch, visual, text = self.size
        return {"k tokens/s": batch * (visual + text) / 1e3}

    def _config(self) -> Any:
        import transformers

        text = self._sizes | {"bos_token_id": None, "eos_token_id": None}
        if self.op == "llava_prefill":
            vision = {"num_hidden_layers": 0, "hidden_size": 16, "num_attention_heads": 1}
            return transformers.LlavaConfig(
                text_config=text, vision_config=vision, image_token_index=_IMAGE
            )
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        return transformers.Qwen2_5_VLConfig(
            text_config=text | {"rope_parameters": rope},
            vision_config={"depth": 0, "hidden_size": 16, "num_heads": 1},
            image_token_id=_IMAGE,
            video_token_id=_VIDEO,
        )

    def inputs(self, device: torch.device) -> Inputs:
        enable = find_op("integrations.transformers", "enable_token_pruning")
        from transformers import AutoModelForImageTextToText

        (items, visual, text), sizes = self.size, self._sizes
        torch.manual_seed(0)
        with device:
            model = AutoModelForImageTextToText.from_config(self._config(), dtype=self.dtype).eval()
            ids = torch.randint(_FIRST_WORD, sizes["vocab_size"], (items, visual + text))
        model.model.get_image_features = _encoded
        ids[:, _TEXT_BEFORE_IMAGE : _TEXT_BEFORE_IMAGE + visual] = _IMAGE
        batch = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "position_ids": torch.arange(visual + text, device=device).expand(items, -1),
            # As large as the text's embeddings.
            "pixel_values": 0.02 * self.normal(device, items, visual, sizes["hidden_size"]),
        }
        pruned = _twin(model)
        options = {"attention_weight": 0.2} if "attention" in self.variant else {}
        keep = _KEEP_OF_FOUR if sizes["num_hidden_layers"] == 4 else _KEEP
        pruning = enable(pruned, keep, **options)
        _prefill(pruned, batch).allocating()

        steps, before = {}, torch.ones_like(ids, dtype=torch.bool)
        for layer, kept in pruning.kept.items():
            stays = (ids != _IMAGE).masked_scatter(ids == _IMAGE, torch.cat(kept).to(device))
            steps[layer] = stays[before].view(items, -1).nonzero()[:, 1].view(items, -1)
            before = stays
        return model, pruned, batch, steps

    def truth(self, inputs: Inputs) -> Truth:
        model, _, batch, steps = inputs
        truth = common.exact(_fp32_logits(model, batch, steps), self.dtype)
        floor = errors.measure(self._floor(inputs).allocating().logits, truth)
        self.max_error = 2 * floor.relative_l2
        return truth

    def comparable(self, result: Any) -> Tensor:
        return result.logits

    def metrics(self, result: Any, errors: Errors) -> dict[str, float]:
        cache = result["cache" if "cache" in result else "past_key_values"]
        size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        sizes = {"cache bytes": size, "of stock's cache": size / self.bytes_moved}
        return super().metrics(result, errors) | sizes

    def ours(self, inputs: Inputs) -> Calls:
        _, pruned, batch, _ = inputs
        return _prefill(pruned, batch)

    def _stock(self, inputs: Inputs) -> Calls:
        model, _, batch, _ = inputs
        return _prefill(model, batch)

    def _floor(self, inputs: Inputs) -> Calls:
        model, _, batch, steps = inputs
        return _prefill(_drop_given(model, steps), batch)

    def yardsticks(self) -> dict[str, Binder]:
        return {STOCK: self._stock, FLOOR: self._floor}


@tracks.in_unit("bytes")
def _cache_bytes(self: common.OnGpu | common.OnCpu, *_: object) -> float:
    """The keys and values that the prefill leaves."""
    return self.metric("cache bytes")


class Gpu(common.OnGpu):
    case = Prefill
    params = (("llava_prefill 8x576x64 layers=4", "qwen_vl_prefill 1x16000x64 layers=4 attention"),)
    track_cache_bytes = _cache_bytes


class Cpu(common.OnCpu):
    case, params = Prefill, (("llava_prefill 2x576x64 tiny",),)
    track_cache_bytes = _cache_bytes


def compare_cases(full: bool, on_gpu: bool) -> list[Case]:
    keys = ["llava_prefill 8x576x64", "qwen_vl_prefill 1x16000x64"]
    if not on_gpu:
        keys = ["llava_prefill 2x576x64 tiny", "qwen_vl_prefill 1x2000x64 tiny"]
    return [Prefill(f"{key}{variant}") for key in keys for variant in ("", " attention")]
