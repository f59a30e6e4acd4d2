// Tokens times a weight on the byte grid, on sm_90. Each warpgroup decodes 64 rows into registers
// while its last products run, and the tensor cores read the tokens from shared memory.
// A cluster adds up its parts itself. With several splits, `sum_splits` finishes the job.
#include "warpgroup_results.cuh"

constexpr int STEP_BYTES = 2 * STEP_CHUNKS, SLOT_BYTES = 2 * SLOT_CHUNKS;
// With few warps, each must hide its own lookups' latency by making them a byte early.
constexpr int AHEAD = WARPS <= 8;
// The next indices are requested over this many of a step's bytes.
constexpr int SPREAD = INDEX_DEPTH > 1 ? 14 : 8;

struct Shared {
  union {
    struct {
      TokenRing tokens[COLUMN_GROUPS];
      Tables tables;
      IndexRing indices;
    } inputs;
    Inbox inbox;
  };
  TokenSignals signals[COLUMN_GROUPS];
  Mailbox mailbox;
};

// What one byte of indices names, in both of a lane's rows.
using Weights = Words<4>[2];

INLINE void multiply_byte(Sums& sums, Weights& rows, const Slot& slot, int byte) {
  FOR(i, 8) pin(rows[i / 4][i % 4]);
  begin_products();
  UNROLL for (int k = 0; k < 4; k += 2) {
    const Words<4> fragment{rows[0][k], rows[1][k], rows[0][k + 1], rows[1][k + 1]};
    const int offset = byte / 2 % SLOT_CHUNKS * TOKENS * 8 + byte % 2 * 4 + k;
    start_product<TOKENS>(sums, fragment, describe_lines(&slot) + offset);
  }
  commit_products();
}

// A warp stalls until the tensor cores take its products, so they go out two at a time.
INLINE void multiply_on_grid(Sums& sums, const Tables& tables, IndexQueue& indices,
                             TokenQueue& tokens) {
  const u32 steps = indices.work.steps;
  Words<4> own[2][STAGES];
  Tables::Entries entries[1 + AHEAD][2];
  Weights weights[2];
  const auto read_indices = [&] {
    indices.wait_for_oldest();
    FOR(half, 2) FOR(i, STAGES) own[half][i] = indices.oldest(half, i);
  };
  const auto look_up = [&](int byte) {
    FOR(half, 2) {
      u32 words[STAGES];
      FOR(i, STAGES) words[i] = own[half][i][byte / 4];
      entries[byte & AHEAD][half] = tables.grid_entries(words, byte % 4);
    }
  };
  if constexpr (AHEAD) read_indices(), look_up(0);
  ROLLED for (u32 step = 0; step < steps; step++) {
    const Slot* slot;
    u32 earlier;
    if constexpr (!AHEAD) read_indices();
    FOR(byte, STEP_BYTES) {
      const bool has_slot_behind = byte >= SLOT_BYTES || step > 0;
      if (AHEAD && byte == STEP_BYTES - 1 && step + 1 < steps) read_indices();
      look_up((byte + AHEAD) % STEP_BYTES);
      FOR(piece, IndexQueue::PIECES)
        if (piece * SPREAD / IndexQueue::PIECES == byte) indices.replace(piece);
      FOR(half, 2) weights[byte % 2][half] = Tables::add_up(entries[byte & AHEAD][half]);
      if (byte % SLOT_BYTES == 0) slot = &tokens.enter();
      multiply_byte(sums, weights[byte % 2], *slot, byte);
      if (byte % SLOT_BYTES == 1 && has_slot_behind) tokens.refill(byte / SLOT_BYTES - 1, earlier);
      wait_for_products<1>();
      if (byte % SLOT_BYTES == 0 && has_slot_behind) earlier = tokens.leave();
    }
  }
  wait_for_products<0>();
  if constexpr (PARTS == 1) tokens.refill(-1, tokens.leave());
}

// For a weight that has left the grid since the caller looked, as one loaded under a CUDA graph.
INLINE void multiply_off_grid(Sums& sums, const Tables& tables, IndexQueue& indices,
                              TokenQueue& tokens, const Tile& tile) {
  const Work& work = indices.work;
  const PackedRows packed(indices.a, tile.first_row);
  ROLLED for (u32 step = 0; step < work.steps; step++) {
    indices.wait_for_oldest();
    const Slot* slot;
    ROLLED for (int byte = 0; byte < STEP_BYTES; byte++) {
      const int word = min(work.lane_word(step) + byte / 4, packed.row_words - 1);
      Weights weights;
      FOR(half, 2) {
        const int row = min(work.lane_row() + half, tile.rows - 1);
        const Half scale = packed.scale(row * packed.row_words + word);
        u32 words[STAGES];
        FOR(i, STAGES) words[i] = indices.oldest(half, i)[byte / 4];
        weights[half] = tables.weights(words, byte % 4, scale.bits);
      }
      if (byte % SLOT_BYTES == 0) slot = &tokens.enter();
      multiply_byte(sums, weights, *slot, byte);
      wait_for_products<0>();
      if ((byte + 1) % SLOT_BYTES == 0) tokens.refill(byte / SLOT_BYTES, tokens.leave());
    }
    indices.replace_oldest();
  }
}

// A thread's share of the check, over all rows that its block will take.
INLINE bool scales_are_one(const Arguments& a, const Work& work) {
  constexpr int BATCH = cdiv(1024, THREADS);
  bool are_one = true;
  ROLLED for (u32 index = work.first_tile;; index += work.workers) {
    const Tile tile(a, index);
    const PackedRows packed(a, tile.first_row);
    const int words = packed.words_into_group + tile.rows * packed.row_words;
    const int groups = cdiv(words, GROUP / WORD_COLUMNS);
    ROLLED for (int first = thread_index(); first < groups; first += BATCH * THREADS) {
      Half scales[BATCH];
      FOR(i, BATCH) scales[i] = load(packed.first_scale + min(first + i * THREADS, groups - 1));
      FOR(i, BATCH) are_one &= scales[i].bits == HALF_ONE;
    }
    if (!work.has_tile_after(a, index)) return are_one;
  }
}

KERNEL void warpgroup_product(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  auto& inputs = shared.inputs;
  const Work work(a);
  IndexQueue indices{a, work, inputs.indices};
  TokenQueue tokens{a, work, inputs.tokens[work.column_group], shared.signals[work.column_group]};

  // The rotation released this kernel after its own wait, so the layer can be read early.
  // Whatever is requested behind the indices waits for them, so the small loads go first, and after
  // a short rotation half of the rows yield to the tokens too.
  const Tables::Share share = Tables::fetch(a.codebooks);
  indices.begin_tile();
  FOR(group, COLUMN_GROUPS) shared.signals[group].open();
  const bool are_one = scales_are_one(a, work);
  const bool yields = TOKENS <= 16 && ROW_GROUPS > 1 && work.warp_row >= ROWS / 2;
  if (!yields) indices.replace_oldest();
  const bool is_on_grid = inputs.tables.fill(share, are_one);
  sync_block();
  wait_for_predecessor();
  release_successor();
  ROLLED for (int i = 0; i < TOKEN_DEPTH; i++) tokens.fill(i, work.warp_row == 0);
  if (yields) indices.replace_oldest();
  if constexpr (INDEX_DEPTH > 1) {
    if (work.steps) tokens.signals.arrivals[0].wait(0);
    ROLLED for (int i = 1; i < INDEX_DEPTH; i++) indices.replace_oldest();
  }

  constexpr bool HAS_SPARE_REGISTERS = TOKENS * WARPS < 1024;
  ROLLED for (u32 index = work.first_tile;; index += work.workers) {
    const Tile tile(a, index);
    Results results;
    if constexpr (HAS_SPARE_REGISTERS) results.fetch(a, work, tile);
    Sums sums = {};
    FOR(i, 4 * QUADS) pin(sums[i]);
    // The vote shows the compiler that the warp stays together, so it uses uniform registers.
    if (all_in_warp(is_on_grid)) multiply_on_grid(sums, inputs.tables, indices, tokens);
    else multiply_off_grid(sums, inputs.tables, indices, tokens, tile);
    FOR(i, 4 * QUADS) pin(sums[i]);
    // Worked out anew, or the lane's row would hold a register all this while.
    if constexpr (!HAS_SPARE_REGISTERS) results.fetch(a, Work(a), tile);
    if constexpr (PARTS > 1) add_parts(sums, work, shared.inbox, shared.mailbox);
    results.write(a, work, sums);
    if (!work.has_tile_after(a, index)) break;
  }
}
