// A stable partition by one block.
#pragma once

// Calls `place(index, slot, is_chosen)` for each index below `size`. The chosen ones get the first
// slots and the others the rest, both in order. Returns how many are chosen.
template <class IsChosen, class Place>
INLINE int partition(int size, IsChosen is_chosen, Place place) {
  auto& counts = shared_memory<int[THREADS]>();
  const int share = cdiv(size, THREADS), first = thread_index() * share;
  const int end = min(first + share, size);
  int own = 0, before = 0, total = 0;
  for (int i = first; i < end; i++) own += is_chosen(i);
  counts[thread_index()] = own;
  sync_block();
  for (int thread = 0; thread < THREADS; thread++) {
    total += counts[thread];
    if (thread < thread_index()) before += counts[thread];
  }
  for (int i = first; i < end; i++) {
    const bool chosen = is_chosen(i);
    place(i, chosen ? before : total + i - before, chosen);
    before += chosen;
  }
  return total;
}
