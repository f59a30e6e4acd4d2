// Codebooks in shared memory, as bytes if they lie on grid.py's grid. Needs the constant STAGES.
#pragma once
#include "format.cuh"

constexpr int GRID_STEPS_PER_UNIT = 16;
constexpr u32 HALF_ONE = 0x3C00;

constexpr int grid_limit(int stage) {
  return stage == 0 ? 48 : stage == 1 ? 36 : stage == 2 ? 24 : 19;
}

// An entry has 64 bytes of copies, and two stages lie side by side across the banks. Lanes of odd
// rows read each such pair in reverse, so the lanes that are served together never share a bank.
// An index selects 256 bytes, so one `permute_bytes` makes an address.
struct Tables {
  static constexpr int SLOTS = cdiv(STAGES, 2) * ENTRIES * 2, ROUNDS = cdiv(SLOTS, THREADS);
  Words<4> copies[ENTRIES][4][4];

  // The stage whose indices this lane must pass in place `i`.
  INLINE static int stage(int i) { return min(i ^ lane_index() / 4 % 2, STAGES - 1); }

  // A thread's share of the codebooks, on its way to `fill`.
  struct Share { Words<4> entries[ROUNDS]; };

  INLINE static Share fetch(const Half* codebooks) {
    Share share;
    FOR(round, ROUNDS) {
      const Slot slot(round);
      const u32 entry = slot.stage * ENTRIES + slot.entry;
      share.entries[round] = load_as<Words<4>>(codebooks + entry * D_SUB);
    }
    return share;
  }

  // All threads call it, and a barrier must follow. If it returns true, the tables serve
  // `grid_weights`, and otherwise `weights`.
  INLINE bool fill(const Share& share, bool scales_are_one) {
    Words<4> bytes[ROUNDS];
    bool is_on_grid = scales_are_one;
    FOR(round, ROUNDS)
      is_on_grid &= to_bytes(bytes[round], share.entries[round], Slot(round).stage);
    is_on_grid = all_in_block(is_on_grid);
    FOR(round, ROUNDS) {
      const Slot slot(round);
      Words<4> value;
      FOR(i, 4) value[i] = is_on_grid ? bytes[round][i] : share.entries[round][i];
      FOR(copy, 4) copies[slot.entry][slot.place][(copy + slot.entry) % 4] = value;
    }
    return is_on_grid;
  }

  struct Entries { Words<2> stages[STAGES]; };

  // What one byte of each of `indices` names.
  INLINE Entries grid_entries(const u32 (&indices)[STAGES], int byte) const {
    const u32 copy = lane_index() / 8 % 2 * 4 + lane_index() % 4;
    Entries found;
    FOR(i, STAGES) found.stages[i] = look_up<Words<2>>(i, indices[i], byte, copy);
    return found;
  }

  // The eight fp16 weights that they add up to. They are exact.
  INLINE Words<4> grid_weights(const u32 (&indices)[STAGES], int byte) const {
    return add_up(grid_entries(indices, byte));
  }
  INLINE static Words<4> add_up(const Entries& entries) {
    Words<2> total{};
    FOR(i, STAGES) FOR(j, 2) total[j] += entries.stages[i][j];
    // Under the byte 0x64, a byte b is the fp16 number 1024 + b. Then (1024 + b) / 16 - 72.
    Words<4> found;
    FOR(j, 4) {
      const u32 pair = permute_bytes(total[j / 2], 0x64646464, j % 2 ? 0x4342 : 0x4140);
      found[j] = multiply_add_halves(pair, 0x2C002C00, 0xD480D480);
    }
    return found;
  }

  // The same for any codebooks, times the fp16 `scale`. The small stages go first, so that only
  // the last sum rounds at the weight's own size.
  INLINE Words<4> weights(const u32 (&indices)[STAGES], int byte, u32 scale) const {
    Words<4> entries[STAGES], total{};
    FOR(i, STAGES) entries[i] = look_up<Words<4>>(i, indices[i], byte, lane_index() % 4);
    UNROLL for (int i = STAGES - 1; i >= 0; i--) FOR(j, 4) {
      const u32 own = entries[i][j], swapped = entries[min(i ^ 1, STAGES - 1)][j];
      total[j] = multiply_add_halves(stage(i) == i ? own : swapped, scale * 0x10001u, total[j]);
    }
    return total;
  }

 private:
  // An odd last stage fills both places of its pair. Spare threads repeat the first slots.
  struct Slot {
    u32 entry, place, stage;

    INLINE explicit Slot(int round) {
      const u32 slot = u32(round * THREADS + thread_index()) % SLOTS;
      entry = slot / 2 % ENTRIES, place = slot / (2 * ENTRIES) * 2 + slot % 2;
      stage = min(place, u32(STAGES - 1));
    }
  };

  // Two copies of an entry as signed base-256 digits, which borrow from their neighbours. In the
  // sum of all stages, 128 more in each digit leaves plain bytes. Returns whether it is exact.
  INLINE static bool to_bytes(Words<4>& bytes, const Words<4>& entry, int stage) {
    constexpr float ROUNDER = 0x1.8p23f;
    const float limit = grid_limit(stage);
    bool is_exact = true;
    FOR(word, 2) {
      u32 digits = stage == 0 ? 0x80808080 : 0;
      FOR(j, 4) {
        const float steps = half_of<Half>(entry[2 * word + j / 2], j % 2) * GRID_STEPS_PER_UNIT;
        const float shifted = steps + ROUNDER;
        is_exact &= (shifted - ROUNDER == steps) & (fabsf(steps) <= limit);
        digits += (bits_of(shifted) - bits_of(ROUNDER)) << 8 * j;
      }
      bytes[word] = bytes[word + 2] = digits;
    }
    return is_exact;
  }

  template <class Entry>
  INLINE Entry look_up(int i, u32 indices, int byte, u32 copy) const {
    const u32 within_pair = (i ^ lane_index() / 4) % 2 * sizeof copies[0][0] + copy * sizeof(Entry);
    const u32 offset = permute_bytes(indices, within_pair, 0x5504 + (byte << 4));
    const char* pair = reinterpret_cast<const char*>(copies[0][i / 2 * 2]);
    return *reinterpret_cast<const Entry*>(pair + offset);
  }
};
