"""The pruning planners: from operands and a `Gpu` to launches."""

from fastkern.pruning.planning.assignment import assign_masked_tokens, assign_tokens
from fastkern.pruning.planning.attention import rater_attention
from fastkern.pruning.planning.merging import kept_positions, merge_kept_tokens, merge_tokens
from fastkern.pruning.planning.rank import masked_rank, matrix_rank
from fastkern.pruning.planning.scores import sparse_vision_attn

__all__ = [
    "assign_masked_tokens",
    "assign_tokens",
    "kept_positions",
    "masked_rank",
    "matrix_rank",
    "merge_kept_tokens",
    "merge_tokens",
    "rater_attention",
    "sparse_vision_attn",
]
