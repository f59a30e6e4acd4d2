"""Token pruning in vision-language models."""

from fastkern.integrations.transformers.pruning.hooks import (
    TokenPruning,
    disable_token_pruning,
    enable_token_pruning,
)

__all__ = ["TokenPruning", "disable_token_pruning", "enable_token_pruning"]
