"""Copies states between the slots of a pool and a prefill's own rows."""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def _copy(
    pool_ptr: tl.tensor,
    own_ptr: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    index: tl.tensor,
    is_live: tl.tensor,
    SIZE: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    pool_ptr, own_ptr = pool_ptr + slot * SIZE + index, own_ptr + row * SIZE + index
    if WRITES:
        tl.store(pool_ptr, tl.load(own_ptr, index < SIZE), is_live & (index < SIZE))
    else:
        tl.store(own_ptr, tl.load(pool_ptr, is_live & (index < SIZE), other=0.0), index < SIZE)


@triton.jit
def copy_slots_kernel(
    written_ptr: tl.tensor,
    angle_ptr: tl.tensor,
    ssm_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    own_angle_ptr: tl.tensor,
    own_ssm_ptr: tl.tensor,
    own_k_ptr: tl.tensor,
    own_v_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    slot_words: tl.int32,
    slot_stride: tl.int64,
    padding_slot: tl.int64,
    pool_rows: tl.int64,
    SIZES: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Writes to the pool if there is a `written_ptr`, and otherwise reads from it.

    `SIZES` counts each tensor's elements in a row. `slot_stride` counts 32-bit words.
    """
    WRITES: tl.constexpr = written_ptr is not None
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    index = (tl.program_id(0) % BLOCKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    slot_ptr = slots_ptr + row * slot_stride
    wide = tl.load(slot_ptr.to(tl.pointer_type(tl.int64)), slot_words == 2, other=0)
    slot = tl.where(slot_words == 2, wide, tl.load(slot_ptr).to(tl.int64))
    is_live = (slot != padding_slot) & (slot >= 0) & (slot < pool_rows)
    slot = tl.where(is_live, slot, 0)
    _copy(ssm_ptr, own_ssm_ptr, slot, row, index, is_live, SIZES.ssm, WRITES)
    _copy(angle_ptr, own_angle_ptr, slot, row, index, is_live, SIZES.angle, WRITES)
    _copy(k_ptr, own_k_ptr, slot, row, index, is_live, SIZES.k, WRITES)
    _copy(v_ptr, own_v_ptr, slot, row, index, is_live, SIZES.v, WRITES)
    if WRITES:
        tl.store(written_ptr + row, is_live.to(tl.int32), tl.program_id(0) % BLOCKS == 0)
