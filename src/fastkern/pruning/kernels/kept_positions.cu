// Fills one item's packed rows with the positions that stay, and any that are left over with -1.
#include "partition.cuh"

KERNEL void kept_positions(const Arguments a) {
  const i64 item = block_index();
  wait_for_predecessor();
  release_successor();
  const i64 start = max(load(a.cu_seqlens + item), 0);
  const i64 end = min(load(a.cu_seqlens + item + 1), a.total);
  const auto stays = [&](int i) { return load(a.targets + item * a.tokens + i) == i; };
  partition(a.tokens, stays, [&](int i, int slot, bool is_kept) {
    if (start + slot >= end) return;
    store(a.items + start + slot, item);
    store<i64>(a.positions + start + slot, is_kept ? i : -1);
  });
}
