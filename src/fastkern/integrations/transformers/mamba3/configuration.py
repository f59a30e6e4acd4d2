"""The `config.json` of a Mamba-3 language model."""

# transformers reads these annotations at run time, so they are not postponed.
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from fastkern.runtime.checks import as_count


class Mamba3Config(PreTrainedConfig):
    """The settings of a Mamba-3 language model, under `mamba-ssm`'s names and with its defaults.

    Args:
        d_model: The width of the residual stream.
        d_intermediate: The MLP's width, which is rounded up to a multiple of 128. 0 is no MLP.
        n_layer: The number of blocks.
        vocab_size: The number of tokens.
        ssm_cfg: The keywords of `Mamba3Mixer`, and optionally `"layer": "Mamba3"`. Its
            `a_activation` is `"heavy_tail"` unless given, as in `mamba-ssm`'s language model.
        attn_layer_idx: It must be empty: attention layers are not supported.
        rms_norm: Whether the norms are RMS norms, or else layer norms.
        residual_in_fp32: Whether the residual stream is fp32 in a 16-bit model.
        pad_vocab_size_multiple: `vocab_size` is rounded up to a multiple of this, which is then
            set to 1, so that `vocab_size` always counts the embedding's rows.
        tie_embeddings: Whether the head shares the embedding's weight.
        use_cache: Whether a call outside training returns a cache by default.
        pad_token_id: For `generate`. `mamba-ssm`'s files give none of these three.
        bos_token_id: For `generate`.
        eos_token_id: For `generate`, which otherwise stops only at its maximum length.
        **kwargs: Those of `PreTrainedConfig`. `attn_cfg` and `fused_add_norm` have no effect.

    Raises:
        TypeError: For a size that is no integer.
        ValueError: For a size out of range, attention layers, or another kind of Mamba.
    """

    # Not "mamba3", which transformers may take for a model of its own.
    model_type = "fastkern_mamba3"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values"]
    attribute_map: ClassVar[dict[str, str]] = {
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layer",
        "tie_word_embeddings": "tie_embeddings",
    }

    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] | None = None
    attn_layer_idx: list[int] | None = None
    rms_norm: bool = True
    residual_in_fp32: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        for name in ("d_model", "n_layer", "vocab_size", "pad_vocab_size_multiple"):
            as_count(name, getattr(self, name), min=1)
        as_count("d_intermediate", self.d_intermediate, min=0)
        if self.attn_layer_idx:
            raise ValueError(f"attn_layer_idx must be empty, got {self.attn_layer_idx}")
        # mamba-ssm's Mamba-1 files name no layer, and have an empty ssm_cfg and this key.
        unnamed = "Mamba1" if self.ssm_cfg == {} and "fused_add_norm" in kwargs else "Mamba3"
        self.ssm_cfg = {"layer": unnamed} | (self.ssm_cfg or {})
        if self.ssm_cfg["layer"] != "Mamba3":
            raise ValueError(f"ssm_cfg's layer must be 'Mamba3', got {self.ssm_cfg['layer']!r}")
        self.vocab_size += -self.vocab_size % self.pad_vocab_size_multiple
        self.pad_vocab_size_multiple = 1
