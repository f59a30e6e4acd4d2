"""fastkern in Hugging Face's transformers: quantised models, Mamba-3 and token pruning."""

# ruff: noqa: E402
from fastkern.integrations.extras import require

require("transformers")

from fastkern.integrations.transformers.mamba3 import (
    Mamba3Config,
    Mamba3ForCausalLM,
    Mamba3Model,
    Mamba3ModelCache,
)
from fastkern.integrations.transformers.pruning import (
    TokenPruning,
    disable_token_pruning,
    enable_token_pruning,
)
from fastkern.integrations.transformers.quantization import (
    FastkernConfig,
    Quality,
    evaluate,
    sample_text,
)

__all__ = [
    "FastkernConfig",
    "Mamba3Config",
    "Mamba3ForCausalLM",
    "Mamba3Model",
    "Mamba3ModelCache",
    "Quality",
    "TokenPruning",
    "disable_token_pruning",
    "enable_token_pruning",
    "evaluate",
    "sample_text",
]
