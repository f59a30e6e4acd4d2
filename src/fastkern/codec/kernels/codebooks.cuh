// Codebooks in shared memory. Needs the constants STAGES and COPIES.
#pragma once
#include "format.cuh"

using Entry = Words<4>;

// Shared memory serves 16-byte loads eight lanes at a time. With a copy for each of the eight,
// random entries never meet in a bank. Two stages share a row, which makes it 256 bytes long.
struct SharedCodebooks {
  Entry slots[cdiv(STAGES, 2)][ENTRIES][2][COPIES];

  // `read(entry)` counts entries through all stages. A block-wide barrier must follow.
  template <class Read>
  INLINE void fill(Read read) {
    constexpr int COUNT = STAGES * ENTRIES, ROUNDS = cdiv(COUNT, THREADS);
    Entry entries[ROUNDS];
    FOR(round, ROUNDS) entries[round] = read(min(round * THREADS + thread_index(), COUNT - 1));
    FOR(round, ROUNDS) {
      const u32 entry = round * THREADS + thread_index(), stage = entry / ENTRIES;
      if (entry >= COUNT) continue;
      Entry* copies = slots[stage / 2][entry % ENTRIES][stage % 2];
      FOR(copy, COPIES) copies[(copy ^ lane_index()) % COPIES] = entries[round];
    }
  }

  INLINE void fill_from(const Half* codebooks) {
    fill([&](int entry) { return load_as<Entry>(codebooks + entry * D_SUB); });
  }

  // The entry that one byte of `indices` names.
  INLINE Entry entry(int stage, u32 indices, int byte) const {
    const u32 copy = lane_index() % COPIES * sizeof(Entry);
    const u32 offset = COPIES == 8 ? permute_bytes(indices, copy, 0x5504 + (byte << 4))
                                   : (indices >> 8 * byte & 0xFF) * sizeof slots[0][0] + copy;
    const char* first = reinterpret_cast<const char*>(slots[stage / 2][0][stage % 2]);
    return *reinterpret_cast<const Entry*>(first + offset);
  }
};
