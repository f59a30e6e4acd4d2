"""The pruning planners: from operands and a `Gpu` to launches."""

from fastkern.pruning.planning.rank import matrix_rank
from fastkern.pruning.planning.scores import sparse_vision_attn
from fastkern.pruning.planning.step import assign_tokens, merge_tokens

__all__ = ["assign_tokens", "matrix_rank", "merge_tokens", "sparse_vision_attn"]
