// A stable partition by one block.
#pragma once

// Calls `place(index, slot, is_chosen)` for each index below `size`. The chosen ones get the first
// slots and the others the rest, both in order. Returns how many are chosen.
template <class IsChosen, class Place>
INLINE int partition(int size, IsChosen is_chosen, Place place) {
  auto& counts = shared_memory<int[WARPS]>();
  const int share = cdiv(size, THREADS) * 32, first = warp_index() * share, lane = lane_index();
  const int end = min(first + share, size);
  u32 own = 0;
  for (int i = first + lane; i < end; i += 32) own += is_chosen(i);
  FOR(bit, 5) own += shuffle_word_xor(own, 1 << bit);
  if (lane == 0) counts[warp_index()] = own;
  sync_block();
  int before = 0, total = 0;
  FOR(warp, WARPS) total += counts[warp], before += warp < warp_index() ? counts[warp] : 0;
  for (int i = first + lane; i - lane < end; i += 32) {
    const bool chosen = i < end && is_chosen(i);
    u32 lanes = u32(chosen) << lane;
    FOR(bit, 5) lanes |= shuffle_word_xor(lanes, 1 << bit);
    const int earlier = before + count_ones(lanes & ((1u << lane) - 1));
    if (i < end) place(i, chosen ? earlier : total + i - earlier, chosen);
    before += count_ones(lanes);
  }
  return total;
}
