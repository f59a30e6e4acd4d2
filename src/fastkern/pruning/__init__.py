"""SparseVLM's visual-token pruning, with an exact rank."""

from fastkern.pruning.attention import rater_attention
from fastkern.pruning.ops import estimate_prune_counts, sketch_rank, sparse_vision_attn
from fastkern.pruning.packing import pack_varlen_batch
from fastkern.pruning.reference import NO_RANK
from fastkern.pruning.step import PrunedTokens, prune_visual_tokens, select_raters
from fastkern.pruning.unpacking import packed_to_padded, unpack_varlen_batch

__all__ = [
    "NO_RANK",
    "PrunedTokens",
    "estimate_prune_counts",
    "pack_varlen_batch",
    "packed_to_padded",
    "prune_visual_tokens",
    "rater_attention",
    "select_raters",
    "sketch_rank",
    "sparse_vision_attn",
    "unpack_varlen_batch",
]
