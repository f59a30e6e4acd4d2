"""Where a sequence's tokens lie, and which slots of scratch memory its chunks take.

`batch` is a `planning.chunks.Sequences`. Whether it is packed is read at run time, so that packed
and plain prefills share their machine code.
"""

import triton
import triton.language as tl


@triton.jit
def _window_chunks(batch: tl.tuple, count: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """The chunks in a full window of a sequence with `count` tokens."""
    return (tl.cdiv(count, TOKENS) + (1 << batch.window_bits) - 1) >> batch.window_bits


@triton.jit
def sequence_bounds(
    batch: tl.tuple, sequence: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its window's first token, token count and first slot. They are in bounds for any offsets."""
    is_packed = batch.offset_stride != 0
    offset_ptr = batch.offsets_ptr + sequence.to(tl.int64) * batch.offset_stride
    start = tl.load(offset_ptr, is_packed, other=0)
    end = tl.load(offset_ptr + batch.offset_stride, is_packed, other=batch.length)
    start = tl.minimum(tl.maximum(start, 0), batch.length)
    end = tl.minimum(tl.maximum(end, start), batch.length)
    first = tl.where(is_packed, start.to(tl.int64), sequence.to(tl.int64) * batch.length)
    chunks = _window_chunks(batch, end - start, TOKENS)
    slot = tl.where(is_packed, (start // TOKENS >> batch.window_bits) + sequence, sequence * chunks)
    done = tl.minimum(batch.window * chunks * TOKENS, end - start)
    return first + done, tl.minimum(chunks * TOKENS, end - start - done), slot


@triton.jit
def locate_chunk(
    batch: tl.tuple, slot: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A slot's sequence, its first token, and the tokens left from there: at most 0 if unused."""
    is_packed = batch.offset_stride != 0
    sequence = tl.where(is_packed, 0, slot // _window_chunks(batch, batch.length, TOKENS))
    last = tl.where(is_packed, batch.sequences - 1, sequence)
    while sequence < last:
        middle = (sequence + last + 1) // 2
        is_before = sequence_bounds(batch, middle, TOKENS)[2] <= slot
        sequence = tl.where(is_before, middle, sequence)
        last = tl.where(is_before, last, middle - 1)
    start, count, first_slot = sequence_bounds(batch, sequence, TOKENS)
    done = (slot - first_slot) * TOKENS
    return sequence, start + done, tl.where(done < 0, 0, count - done)
