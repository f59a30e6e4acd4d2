// How `warpgroup_product` shares out its work, and brings indices and tokens to shared memory.
//
// A tile is ROWS rows times TOKENS tokens. A step is 512 columns: lane 4g + t of a warp holds the
// t-th 16 bytes of each stage's indices, for the warp's rows 2g and 2g + 1. Two of those bytes from
// every lane make a chunk, and the rotation writes the tokens in that order.
#pragma once
#include <warpgroup.cuh>

#include "grid.cuh"

constexpr int GROUPS = WARPS / 4, ROW_GROUPS = GROUPS / COLUMN_GROUPS, ROWS = 64 * ROW_GROUPS;
constexpr int PARTS = CLUSTER * COLUMN_GROUPS;
constexpr int STEP_WORDS = 16, STEP_CHUNKS = 8, STEP_SLOTS = STEP_CHUNKS / SLOT_CHUNKS;

// The columns are shared out among splits, a cluster's blocks, and a block's column groups.
// Each cluster takes every `workers`-th tile.
struct Work {
  u32 first_tile, workers, split, rank, column_group, warp_row, all_steps, first_step, steps;

  INLINE explicit Work(const Arguments& a) {
    constexpr u32 RANGES = SPLITS * CLUSTER;
    const u32 range = block_index() % RANGES, warp = uniform_warp_index();
    first_tile = block_index() / RANGES, workers = block_count() / RANGES;
    split = range / CLUSTER, rank = range % CLUSTER;
    column_group = warp / 4 % COLUMN_GROUPS;
    warp_row = warp / 4 / COLUMN_GROUPS * 64 + warp % 4 * 16;
    all_steps = cdiv(u32(a.padded_width), STEP_WORDS * WORD_COLUMNS);
    const u32 begin = range * all_steps / RANGES, end = (range + 1) * all_steps / RANGES;
    first_step = begin + column_group;
    steps = (end - begin + COLUMN_GROUPS - 1 - column_group) / COLUMN_GROUPS;
  }

  // With several parts, the plan gives each cluster one tile.
  INLINE bool has_tile_after(const Arguments& a, u32 tile) const {
    return PARTS == 1 && tile + workers < u32(a.tiles);
  }
  INLINE int lane_row() const { return warp_row + lane_index() / 4 * 2; }
  INLINE int lane_word(u32 step) const {
    return (first_step + step * COLUMN_GROUPS) * STEP_WORDS + lane_index() % 4 * 4;
  }
};

// Tiles that read the same indices are neighbours, and so run at the same time.
struct Tile {
  int first_row, rows;
  u32 token_tile;

  INLINE Tile(const Arguments& a, u32 index) {
    const u32 down = a.token_tiles > 1 ? index / u32(a.token_tiles) : index;
    first_row = down * ROWS, token_tile = index - down * u32(a.token_tiles);
    rows = min(int(a.rows) - first_row, ROWS);
  }
};

using IndexRing = Words<4>[INDEX_DEPTH][2][STAGES][THREADS];

// Each thread copies the indices that it reads itself, so they need no barrier. What is not copied
// stays stale: any byte names a finite entry, and the tokens are zero past the width.
struct IndexQueue {
  static constexpr int PIECES = 2 * STAGES, STRIDE = COLUMN_GROUPS * STEP_WORDS;
  const Arguments& a;
  const Work& work;
  IndexRing& ring;
  u32 tile = work.first_tile, place = 0;
  // Of the next step to request: this lane's first word, and what is left from there on.
  const u32* from;
  int steps, rows, words;

  INLINE Words<4>& oldest(int half, int i) { return ring[place][half][i][thread_index()]; }
  INLINE static void wait_for_oldest() { wait_for_copies<INDEX_DEPTH - 1>(); }

  INLINE void begin_tile() {
    const Tile where(a, tile);
    const PackedRows packed(a, where.first_row + work.lane_row());
    from = packed.indices(0, work.lane_word(0)), words = packed.row_words - work.lane_word(0);
    steps = work.steps, rows = steps ? where.rows - work.lane_row() : 0;
  }

  // The oldest step's place takes a new one, a piece at a time and in order.
  INLINE void replace(int piece) {
    const PackedRows packed(a, 0);
    const int half = piece / STAGES, i = piece % STAGES;
    const u32* own = from + Tables::stage(i) * packed.stage_words + half * packed.row_words;
    FOR(part, 4 / COPY_WORDS) {
      using Part = Words<COPY_WORDS>;
      const bool exists = half < rows && part * COPY_WORDS < words;
      const auto to = reinterpret_cast<Part*>(&oldest(half, i)) + part;
      // The first fetches the whole line into L2, where the next column group finds its half.
      if constexpr (COLUMN_GROUPS > 1 && COPY_WORDS == 4)
        start_copy_or_clear(&oldest(half, i), reinterpret_cast<const Words<4>*>(own), exists);
      else start_copy_if(exists, to, reinterpret_cast<const Part*>(own) + part);
    }
    if (piece < PIECES - 1) return;
    commit_copies();
    place = place + 1 < INDEX_DEPTH ? place + 1 : 0;
    from += STRIDE, words -= STRIDE;
    if (--steps > 0) return;
    if (work.has_tile_after(a, tile)) tile += work.workers, begin_tile();
    else rows = 0;
  }
  INLINE void replace_oldest() { FOR(piece, PIECES) replace(piece); }
};

struct Slot { Words<4> chunks[SLOT_CHUNKS][TOKENS][8]; };
using TokenRing = Slot[TOKEN_DEPTH];

struct TokenSignals {
  Arrival arrivals[TOKEN_DEPTH];
  u32 departures[TOKEN_DEPTH];

  // All threads call it, and a barrier must follow.
  INLINE void open() {
    FOR(i, TOKEN_DEPTH) arrivals[i].open();
    if (thread_index() < TOKEN_DEPTH) departures[thread_index()] = 0;
  }
};

// A column group's slots go round in a ring. The last warp to leave one has it filled again.
struct TokenQueue {
  static constexpr int READERS = 4 * ROW_GROUPS;
  const Arguments& a;
  const Work& work;
  TokenRing& ring;
  TokenSignals& signals;
  // Of the next slot to fill, and then of the next to read.
  u32 tile = work.first_tile, source = first_source(), steps = work.steps, free_place = 0;
  u32 place = 0, parity = 0;

  INLINE u32 first_source() const {
    return (Tile(a, tile).token_tile * work.all_steps + work.first_step) * STEP_SLOTS;
  }

  // Every warp calls it, to keep count. `slot` counts from the start of any earlier step.
  INLINE void fill(int slot, bool is_mine) {
    if (is_mine && steps) {
      const Slot* from = reinterpret_cast<const Slot*>(a.rotated) + source + slot % STEP_SLOTS;
      signals.arrivals[free_place].start_copy_by_warp(&ring[free_place], from);
    }
    free_place = free_place + 1 < TOKEN_DEPTH ? free_place + 1 : 0;
    if ((slot + 1) % STEP_SLOTS) return;
    source += COLUMN_GROUPS * STEP_SLOTS, steps -= steps > 0;
    if (!steps && work.has_tile_after(a, tile))
      tile += work.workers, source = first_source(), steps = work.steps;
  }

  INLINE const Slot& enter() {
    signals.arrivals[place].wait(parity);
    const Slot& found = ring[place];
    if (++place == TOKEN_DEPTH) place = 0, parity ^= 1;
    return found;
  }

  // Leaves the oldest slot. The result takes a while, and must then go to `refill`.
  INLINE u32 leave() { return count_warp<READERS>(signals.departures[free_place]); }
  INLINE void refill(int slot, u32 earlier) {
    fill(slot + TOKEN_DEPTH, !all_in_warp(earlier != READERS - 1));
  }
};
