"""Where a sequence's tokens lie, and which slots of scratch memory its chunks take.

`batch` is a `planning.prefill.Sequences`. Whether it is packed is read at run time, so that packed
and plain prefills share their machine code.
"""

import triton
import triton.language as tl


@triton.jit
def sequence_bounds(
    batch: tl.tuple, sequence: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first token, its token count and its first slot. They are in bounds for any offsets."""
    is_packed = batch.offset_stride != 0
    offset_ptr = batch.offsets_ptr + sequence.to(tl.int64) * batch.offset_stride
    start = tl.load(offset_ptr, is_packed, other=0)
    end = tl.load(offset_ptr + batch.offset_stride, is_packed, other=batch.length)
    start = tl.minimum(tl.maximum(start, 0), batch.length)
    end = tl.minimum(tl.maximum(end, start), batch.length)
    first = tl.where(is_packed, start.to(tl.int64), sequence.to(tl.int64) * batch.length)
    slot = tl.where(is_packed, start // TOKENS + sequence, sequence * tl.cdiv(batch.length, TOKENS))
    return first, end - start, slot


@triton.jit
def locate_chunk(
    batch: tl.tuple, slot: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A slot's sequence, its first token, and the tokens left from there: at most 0 if unused."""
    is_packed = batch.offset_stride != 0
    sequence = tl.where(is_packed, 0, slot // tl.cdiv(batch.length, TOKENS))
    last = tl.where(is_packed, batch.sequences - 1, sequence)
    while sequence < last:
        middle = (sequence + last + 1) // 2
        is_before = sequence_bounds(batch, middle, TOKENS)[2] <= slot
        sequence = tl.where(is_before, middle, sequence)
        last = tl.where(is_before, last, middle - 1)
    start, count, first_slot = sequence_bounds(batch, sequence, TOKENS)
    done = (slot - first_slot) * TOKENS
    return sequence, start + done, tl.where(done < 0, 0, count - done)
