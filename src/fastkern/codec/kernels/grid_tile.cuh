// One block's share of a product on the tensor cores: up to ROWS rows times up to TOKENS tokens,
// over a range of steps. A step is 128 columns. Indices and tokens reach shared memory by
// asynchronous copies, DEPTH - 1 rounds ahead, straight from format 1's layout.
//
// In a round, each of COLUMN_WARPS warps takes one step, for ROW_TILES tiles of 16 rows. Lane
// 4 * g + t holds the step's t-th word of indices, for rows g and g + 8 of each tile.
//
// Needs the constants STAGES, ROW_TILES, TOKEN_TILES, COLUMN_WARPS, DEPTH, and COPY_WORDS: 1, 2 or
// 4, which must divide a row's words.
#pragma once
#include "grid.cuh"

constexpr int ROW_WARPS = WARPS / COLUMN_WARPS, STEP_WORDS = 4;
constexpr int ROWS = 16 * ROW_TILES * ROW_WARPS, TOKENS = 8 * TOKEN_TILES;
// Eight tokens' step, as `rotate_input` writes it: [byte of a word][lane].
constexpr int STEP_VECTORS = 4 * 32;

struct Round {
  Words<STEP_WORDS> indices[STAGES][ROWS * COLUMN_WARPS];
  Words<4> tokens[TOKEN_TILES][COLUMN_WARPS * STEP_VECTORS];

  // Swizzled, so that one step of eight rows spreads over the banks. It repeats every eight rows.
  INLINE static u32 place(u32 row, u32 step) {
    const u32 plain = row * COLUMN_WARPS + step;
    return plain ^ plain / 8 % COLUMN_WARPS;
  }
};

union TileMemory {
  struct {
    Tables tables;
    Round rounds[DEPTH];
  } inputs;
  // Padded so that a warp's fragments spread over the banks.
  float sums[COLUMN_WARPS][TOKENS][ROWS + 4];

  // After `multiply`: the sum, without the row's scale or the token's factor.
  INLINE float total(int token, int row) const {
    float found = sums[0][token][row];
    FOR(warp, COLUMN_WARPS - 1) found += sums[warp + 1][token][row];
    return found;
  }
};

// What is not copied stays stale. That is harmless: any byte names a finite entry, the tokens are
// zero in a step's columns past the width, and other rows' and tokens' sums are never read.
struct Tile {
  PackedRows packed;
  const Words<4>* tokens;
  int rows, token_tiles, first_step, end_step;

  using Sums = float[ROW_TILES][TOKEN_TILES][4];

  INLINE static int row_warp() { return warp_index() / COLUMN_WARPS; }
  INLINE static int column_warp() { return warp_index() % COLUMN_WARPS; }
  // Warps take tiles in turn, so that they share a short block's rows evenly.
  INLINE static int first_row_of(int tile) { return 16 * (tile * ROW_WARPS + row_warp()); }

  // These two loops stay rolled, or their addresses would take the registers that the sums need.
  INLINE void copy_indices(Round& round, int step) const {
    using Piece = Words<COPY_WORDS>;
    constexpr int PER_ROW = COLUMN_WARPS * STEP_WORDS / COPY_WORDS, AT_ONCE = THREADS / PER_ROW;
    static_assert(AT_ONCE % 8 == 0);
    const u32 first = u32(thread_index()) / PER_ROW;
    const u32 word = u32(thread_index()) % PER_ROW * COPY_WORDS;
    const int in_row = step * STEP_WORDS + word;
    if (in_row >= min(end_step * STEP_WORDS, packed.row_words)) return;
    u32* to = &round.indices[0][Round::place(first, word / STEP_WORDS)][word % STEP_WORDS];
    ROLLED for (int row = first; row < rows; row += AT_ONCE) {
      const u32* from = packed.indices(0, row * packed.row_words + in_row);
      FOR(stage, STAGES) {
        start_copy(reinterpret_cast<Piece*>(to + stage * ROWS * COLUMN_WARPS * STEP_WORDS),
                   reinterpret_cast<const Piece*>(from));
        from += packed.stage_words;
      }
      to += AT_ONCE * COLUMN_WARPS * STEP_WORDS;
    }
  }

  INLINE void copy_tokens(Round& round, int step) const {
    const int count = min(end_step - step, COLUMN_WARPS) * STEP_VECTORS;
    const Words<4>* from = tokens + u32(step * STEP_VECTORS + thread_index());
    ROLLED for (int t = 0; t < min(token_tiles, TOKEN_TILES); t++) {
      FOR(i, cdiv(COLUMN_WARPS * STEP_VECTORS, THREADS)) {
        const int vector = i * THREADS + thread_index();
        if (vector < count) start_copy(&round.tokens[t][vector], from + i * THREADS);
      }
      from += cdiv(u32(packed.row_words), STEP_WORDS) * STEP_VECTORS;
    }
  }

  // Two addresses serve all of a lane's words, since the rest of each offset is constant.
  INLINE static void read_indices(u32 (&words)[STAGES], const Round& round, int tile, int half) {
    const u32 place = Round::place(first_row_of(0) + lane_index() / 4, column_warp());
    const int further = (16 * tile * ROW_WARPS + 8 * half) * COLUMN_WARPS;
    FOR(i, STAGES) {
      const int pair = i / 2 * 2, stage = pair + 1 < STAGES ? Tables::stage(i % 2) : 0;
      const u32* first = &round.indices[stage][place][lane_index() % 4];
      words[i] = first[(pair * ROWS * COLUMN_WARPS + further) * STEP_WORDS];
    }
  }

  INLINE static Words<4> read_tokens(const Round& round, int tile, int byte) {
    return round.tokens[tile][column_warp() * STEP_VECTORS + 32 * byte + lane_index()];
  }

  // The k-th half of one byte's columns.
  INLINE static void accumulate(float* sums, const Words<4> (&rows)[2], Words<4> tokens, int k) {
    const Words<4> weights{rows[0][2 * k], rows[1][2 * k], rows[0][2 * k + 1], rows[1][2 * k + 1]};
    ::multiply(Half{}, sums, weights, {tokens[2 * k], tokens[2 * k + 1]});
  }

  template <int TILES>
  INLINE static void grid_step(Sums& sums, const Tables& tables, const Round& round) {
    u32 words[TILES][2][STAGES];
    FOR(r, TILES) FOR(half, 2) read_indices(words[r][half], round, r, half);
    // This loop and its barrier keep the compiler from loading so far ahead that it spills.
    constexpr int AT_ONCE = ROW_TILES * TOKEN_TILES > 16 ? 1 : 4;
    ROLLED for (int first = 0; first < 4; first += AT_ONCE) FOR(i, AT_ONCE) {
      const int byte = first + i;
      Words<4> tokens[TOKEN_TILES];
      FOR(t, TOKEN_TILES) tokens[t] = read_tokens(round, t, byte);
      FOR(r, TILES) {
        Words<4> weights[2];
        FOR(half, 2) weights[half] = tables.grid_weights(words[r][half], byte);
        FOR(k, 2) FOR(t, TOKEN_TILES) accumulate(sums[r][t], weights, tokens[t], k);
      }
      sync_warp();
    }
  }

  // For a weight that has left the grid since the caller looked, as one loaded under a CUDA graph.
  // It takes a tile at a time, to cost `grid_step` no registers.
  INLINE void general_step(Sums& sums, const Tables& tables, const Round& round, int step) const {
    const int in_row = min(step * STEP_WORDS + lane_index() % 4, packed.row_words - 1);
    ROLLED for (int turn = 0; turn < 4 * ROW_TILES; turn++) {
      const int tile = turn / 4, byte = turn % 4;
      Words<4> weights[2];
      FOR(half, 2) {
        const int row = min(first_row_of(tile) + 8 * half + lane_index() / 4, rows - 1);
        const Half scale = packed.scale(row * packed.row_words + in_row);
        u32 words[STAGES];
        read_indices(words, round, tile, half);
        weights[half] = tables.weights(words, byte, scale.bits);
      }
      FOR(r, ROW_TILES) if (r == tile) FOR(t, TOKEN_TILES) FOR(k, 2)
        accumulate(sums[r][t], weights, read_tokens(round, t, byte), k);
    }
  }

  // Starts the first indices' copy too, behind the loads that the tables must wait for.
  INLINE bool fill_tables(TileMemory& shared, const Half* codebooks) const {
    const int words = packed.words_into_group + rows * packed.row_words;
    const int groups = cdiv(words, GROUP / WORD_COLUMNS);
    const Tables::Share share = Tables::fetch(codebooks);
    const Half first = load(packed.first_scale + min(thread_index(), groups - 1));
    copy_indices(shared.inputs.rounds[0], first_step);
    bool are_one = first.bits == HALF_ONE;
    for (int group = THREADS + thread_index(); group < groups; group += THREADS)
      are_one &= load(packed.first_scale + group).bits == HALF_ONE;
    return shared.inputs.tables.fill(share, are_one);
  }

  // Calls `work(sums, round, step)` for each of this warp's steps, once its copies have arrived.
  template <class Work>
  INLINE void sum_steps(TileMemory& shared, Work work) const {
    auto& rounds = shared.inputs.rounds;
    Sums sums = {};
    int now = 0;
    ROLLED for (int step = first_step; step < end_step; step += COLUMN_WARPS) {
      wait_for_copies<DEPTH - 2>();
      sync_block();
      Round& spare = rounds[now ? now - 1 : DEPTH - 1];
      const int ahead = step + (DEPTH - 1) * COLUMN_WARPS;
      if (ahead < end_step) copy_indices(spare, ahead), copy_tokens(spare, ahead);
      commit_copies();
      if (step + column_warp() < end_step) work(sums, rounds[now], step + column_warp());
      now = now == DEPTH - 1 ? 0 : now + 1;
    }
    sync_block();
    FOR(r, ROW_TILES) FOR(t, TOKEN_TILES) FOR(i, 4) {
      const int row = first_row_of(r) + i / 2 * 8 + lane_index() / 4;
      shared.sums[column_warp()][8 * t + lane_index() % 4 * 2 + i % 2][row] = sums[r][t][i];
    }
  }

  // All threads call `fill_tables`, which reads no token, and then this, which ends in a barrier.
  INLINE void multiply(TileMemory& shared, bool is_on_grid) const {
    const Tables& tables = shared.inputs.tables;
    FOR(i, DEPTH - 1) {
      copy_tokens(shared.inputs.rounds[i], first_step + i * COLUMN_WARPS);
      if (i > 0) copy_indices(shared.inputs.rounds[i], first_step + i * COLUMN_WARPS);
      commit_copies();
    }
    if (is_on_grid) {
      sum_steps(shared, [&](Sums& sums, const Round& round, int) {
        const bool has_last_tile = ROW_TILES == 1 || first_row_of(ROW_TILES - 1) < rows;
        if (has_last_tile) grid_step<ROW_TILES>(sums, tables, round);
        else grid_step<max(ROW_TILES - 1, 1)>(sums, tables, round);
      });
    } else {
      sum_steps(shared, [&](Sums& sums, const Round& round, int step) {
        general_step(sums, tables, round, step);
      });
    }
    sync_block();
  }
};
