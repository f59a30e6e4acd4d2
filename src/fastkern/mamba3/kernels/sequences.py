"""Where a sequence's tokens lie, and which slots of scratch memory its chunks take."""

import triton
import triton.language as tl


@triton.jit
def extent(
    offsets_ptr: tl.tensor, sequence: tl.tensor, length: tl.int32, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first token, its token count and its first slot. They are in bounds for any offsets."""
    if offsets_ptr is None:
        return sequence.to(tl.int64) * length, length, sequence * tl.cdiv(length, TOKENS)
    else:
        start = tl.minimum(tl.maximum(tl.load(offsets_ptr + sequence), 0), length)
        end = tl.minimum(tl.maximum(tl.load(offsets_ptr + sequence + 1), start), length)
        return (
            start.to(tl.int64),
            (end - start).to(tl.int32),
            start.to(tl.int32) // TOKENS + sequence,
        )


@triton.jit
def chunk_in(
    offsets_ptr: tl.tensor,
    slot: tl.tensor,
    sequences: tl.int32,
    length: tl.int32,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A slot's sequence, its first token, and the tokens left from there: at most 0 if unused."""
    if offsets_ptr is None:
        sequence = slot // tl.cdiv(length, TOKENS)
    else:
        sequence, last = slot * 0, sequences - 1
        while sequence < last:
            middle = (sequence + last + 1) // 2
            is_before = extent(offsets_ptr, middle, length, TOKENS)[2] <= slot
            sequence = tl.where(is_before, middle, sequence)
            last = tl.where(is_before, last, middle - 1)
    start, count, first_slot = extent(offsets_ptr, sequence, length, TOKENS)
    done = (slot - first_slot) * TOKENS
    return sequence, start + done, tl.where(done < 0, 0, count - done)
