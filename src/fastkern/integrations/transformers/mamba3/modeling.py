"""Mamba-3 language models with the weights of `mamba-ssm`'s and the interface of transformers'."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel, initialization
from transformers.generation import GenerationMode
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from fastkern.integrations.transformers.mamba3.blocks import (
    Mamba3Block,
    add_norm,
    make_norm,
    project,
)
from fastkern.integrations.transformers.mamba3.cache import Mamba3ModelCache
from fastkern.integrations.transformers.mamba3.configuration import Mamba3Config
from fastkern.integrations.transformers.mamba3.packing import find_packing, real_tokens
from fastkern.mamba3 import Mamba3Mixer

# "cache" in transformers 5.27, and "past_key_values" in 5.17. Calls may use either name.
_CACHE = dataclasses.fields(BaseModelOutputWithPast)[1].name
_EMBEDDING_STD = 0.02


def _given_cache(cache: object, past_key_values: object) -> Mamba3ModelCache | None:
    if cache is not None and past_key_values is not None:
        raise TypeError("the model takes either cache or past_key_values, got both")
    given = past_key_values if cache is None else cache
    if given is not None and not isinstance(given, Mamba3ModelCache):
        raise TypeError(f"cache must be a Mamba3ModelCache, got {type(given).__name__}")
    return given


class _Mamba3PreTrainedModel(PreTrainedModel):
    config_class = Mamba3Config
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar[list[str]] = ["Mamba3Block"]
    _can_compile_fullgraph = True
    _is_stateful = True

    def _init_weights(self, module: nn.Module) -> None:
        """As `mamba-ssm` does. transformers' functions leave alone what a checkpoint gave."""
        if isinstance(module, Mamba3Mixer):
            for parameter, value in module.initial_values():
                initialization.copy_(parameter, value)
        elif isinstance(module, nn.Linear):
            # What is added to the residual stream shrinks with the depth.
            depth = self.config.n_layer if getattr(module, "ends_branch", False) else 1
            bound = (module.in_features * depth) ** -0.5
            initialization.uniform_(module.weight, -bound, bound)
        elif isinstance(module, nn.Embedding):
            initialization.normal_(module.weight, std=_EMBEDDING_STD)
        else:
            super()._init_weights(module)


class Mamba3Model(_Mamba3PreTrainedModel):
    """The embedding, the blocks and the last norm of `Mamba3ForCausalLM`.

    Args:
        config: Its settings.
    """

    _input_embed_layer = "embedding"

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        self.layers = nn.ModuleList(Mamba3Block(config, i) for i in range(config.n_layer))
        self.norm_f = make_norm(config)
        self.gradient_checkpointing = False
        for name, module in self.layers.named_modules():
            if name.endswith(("mixer.out_proj", "mlp.fc2")):
                module.ends_branch = True
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Mamba3ModelCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        past_key_values: Mamba3ModelCache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Returns the last hidden state, `(batch, length, d_model)`, with zeros for padding.

        `input_ids`, `attention_mask`, `position_ids`, `cache`, `inputs_embeds`, `use_cache`,
        `output_hidden_states` and `past_key_values`, and the errors, are those of
        `Mamba3ForCausalLM.forward`. `kwargs` have no effect.
        """
        x, cache = self._embedded(input_ids, inputs_embeds), _given_cache(cache, past_key_values)
        shape = x.shape[0], x.shape[1]
        cached_rows = -1 if cache is None else cache.batch_size
        if cached_rows not in (-1, shape[0]):
            raise ValueError(f"cache must have the batch's {shape[0]} rows, got {cached_rows}")
        is_step = cached_rows != -1 and shape[1] == 1 and not torch.is_grad_enabled()
        packing = slots = None
        if not is_step:
            packing = find_packing(shape, attention_mask, position_ids)
        elif attention_mask is not None:
            is_real = real_tokens(attention_mask, shape)[:, 0].to(x.device)
            slots = torch.where(is_real, torch.arange(shape[0], device=x.device), -1)
        cu_seqlens = None if packing is None else packing.cu_seqlens.to(x.device)
        has_row_each = cu_seqlens is None or len(cu_seqlens) == shape[0] + 1
        cache = self._cache_to_fill(cache, use_cache, has_row_each)

        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        x, residual, hidden_states = x if packing is None else packing.pack(x), None, []
        # A batch may be padding alone.
        for layer in self.layers if x.shape[1] else ():
            if output_hidden_states:
                hidden_states.append(x if residual is None else (residual + x).to(x.dtype))
            x, residual = layer(
                x, residual, cache=cache, cu_seqlens=cu_seqlens, slots=slots, is_step=is_step
            )
        hidden_states.append(add_norm(self.norm_f, x, residual, self.config.residual_in_fp32)[0])
        if packing is not None:
            hidden_states = [packing.unpack(each) for each in hidden_states]
        if cache is not None:
            cache.advance(shape[1], x.device)
        return BaseModelOutputWithPast(
            last_hidden_state=hidden_states[-1],
            hidden_states=tuple(hidden_states) if output_hidden_states else None,
            **{_CACHE: cache},
        )

    def _embedded(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("the model takes either input_ids or inputs_embeds, got both or none")
        x: Tensor = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        if x.ndim != 3 or x.shape[1] == 0:
            name = "input_ids" if inputs_embeds is None else "inputs_embeds"
            found = tuple(x.shape[:-1])
            raise ValueError(f"{name} must be (batch, length of 1 or more) tokens, got {found}")
        return x

    def _cache_to_fill(
        self, given: Mamba3ModelCache | None, use_cache: bool | None, has_row_each: bool
    ) -> Mamba3ModelCache | None:
        is_recomputed = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if given is not None and is_recomputed:
            raise ValueError("cache must be None under gradient checkpointing, got one")
        if given is not None and not has_row_each:
            raise ValueError("cache must be None where position_ids restart within a row, got one")
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if given is None and use_cache and has_row_each and not is_recomputed:
            return Mamba3ModelCache()
        return given


class Mamba3ForCausalLM(_Mamba3PreTrainedModel, GenerationMixin):
    """A Mamba-3 language model. `from_pretrained` takes a folder that `mamba-ssm` saved.

    `generate` takes padded batches and beams, but no assistant. With
    `cache_implementation="static"` it compiles its decoding step into a CUDA graph.

    Args:
        config: Its settings.
    """

    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "backbone.embedding.weight"}

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__(config)
        self.backbone = Mamba3Model(config)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Mamba3ModelCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        past_key_values: Mamba3ModelCache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Predicts each token's successor.

        One token per row after a filled cache, without gradients, is a step: it never waits for
        the GPU, and can be captured in a CUDA graph.

        Args:
            input_ids: Integer `(batch, length)`.
            attention_mask: `(batch, length or more)`, of which the last columns count. A 0 marks
                padding, which may lie anywhere and changes no state.
            position_ids: `(batch, length)`. Only their zeros matter: each starts a new sequence,
                as `DataCollatorWithFlattening` marks them. Such a batch has no cache.
            cache: The state after the earlier tokens. It is updated.
            inputs_embeds: `(batch, length, d_model)`, in place of `input_ids`.
            labels: `(batch, length)`, for the loss. They are shifted here, and -100 is skipped.
            use_cache: Whether to make a cache if none is given: by default, outside training.
            output_hidden_states: Whether to return each block's input and the last norm's output.
            logits_to_keep: How many of the last positions get logits (0 is all), or their indices.
            past_key_values: transformers 5.17's name for `cache`.
            **kwargs: For the loss function.

        Returns:
            The loss if there are labels, the logits `(batch, positions, vocab_size)`, and the
            cache and the hidden states if wanted.

        Raises:
            TypeError: For a cache of another class.
            ValueError: For a wrong shape, or a cache beside flattened sequences or gradient
                checkpointing.
        """
        outputs = self.backbone(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=_given_cache(cache, past_key_values),
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            return_dict=True,
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = project(self.lm_head, outputs.last_hidden_state[:, kept]), None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            **{_CACHE: getattr(outputs, _CACHE)},
        )

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Returns `generate`'s next call: what is new of `input_ids` or `inputs_embeds`.

        `attention_mask` stays as it is, instead of becoming attention's. `kwargs` are passed on.
        """
        kwargs.pop("position_ids", None)
        inputs: dict[str, Any] = super().prepare_inputs_for_generation(
            input_ids, inputs_embeds=inputs_embeds, **kwargs
        )
        # A generated token is never padding, and a mask that grows would recompile the step.
        if kwargs.get("is_first_iteration") or kwargs.get("next_sequence_length") != 1:
            inputs["attention_mask"] = attention_mask
        return inputs

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        *_: Any,
        **__: Any,
    ) -> None:
        if generation_mode == GenerationMode.ASSISTED_GENERATION or generation_config.is_assistant:
            raise ValueError("assisted generation needs to undo tokens, which Mamba-3 cannot")
        kind = generation_config.cache_implementation
        if kind not in (None, "dynamic", "static"):
            raise ValueError(f"cache_implementation must be 'dynamic' or 'static', got {kind!r}")
        names = "cache", "past_key_values"
        cache = _given_cache(*(model_kwargs.pop(name, None) for name in names))
        if cache is not None:
            # Otherwise `generate` may run one step more than it returns.
            cache._is_user_defined = True
            cache.is_compileable |= kind == "static"
        elif generation_config.use_cache:
            cache = Mamba3ModelCache(is_compileable=kind == "static")
        if cache is not None:
            model_kwargs[_CACHE] = cache
