// One head's state in the registers of four warps, and its way from and to a cache.
#pragma once
#include "terms.cuh"

INLINE i64 key_offset(int sequence, int rank, int head) {
  return ((i64(sequence) * RANK + rank) * HEADS + head) * D_STATE;
}

// Its rows are channels. Its columns are the rows of the keys' two tiles.
struct State {
  Sums tiles[2];

  // In a cache: this thread's first entry, and from there to its others.
  INLINE static int first_column() { return state_column(0, 2 * in_quad()); }
  INLINE static i64 first_entry(int sequence, int head) {
    return ((i64(sequence) * HEADS + head) * HEADDIM + own_row(0)) * D_STATE + first_column();
  }
  INLINE static int entry(int tile, int half, int i) {
    return 8 * half * D_STATE + state_column(tile, i / 2 * 8 + i % 2);
  }

  INLINE void fetch(const float* ssm, int sequence, int head) {
    ssm += first_entry(sequence, head);
    FOR(tile, 2) FOR(half, 2) FOR(i, 16) tiles[tile](half, i) = load(ssm + entry(tile, half, i));
  }

  INLINE void save(float* ssm, int sequence, int head) {
    // Which of a thread's columns is the next in the layer's order.
    constexpr int NEXT = IS_MIMO ? 1 : 2;
    ssm += first_entry(sequence, head);
    FOR(tile, 2) FOR(half, 2) FOR(i, 16) {
      if (i & NEXT) continue;
      const float two[] = {tiles[tile](half, i), tiles[tile](half, i | NEXT)};
      store_floats<2>(ssm + entry(tile, half, i), two);
    }
  }

  // From zeros or the cache, whose last update the first token adds once more.
  INLINE void start(const Arguments& a, int sequence, int head, const Sequence& tokens) {
    FOR(tile, 2) tiles[tile] = {};
    if (a.has_state) fetch(a.ssm, sequence, head);
    if (!a.has_state || !tokens.count) return;
    const BFloat* first = a.projected + tokens.first_token * WIDTH;
    const float delta = softplus(read(first + DT_OFFSET, head) + read(a.dt_bias, head));
    const float share = delta * sigmoid(-read(first + TRAP_OFFSET, head));
    ROLLED for (int rank = 0; rank < RANK; rank++) {
      float v[2];
      FOR(half, 2) {
        v[half] = share * read(a.v, (i64(sequence) * HEADS + head) * HEADDIM + own_row(half)) *
                  read(a.mimo_x, (head * RANK + rank) * HEADDIM + own_row(half));
      }
      const BFloat* keys = a.k + key_offset(sequence, rank, head) + first_column();
      FOR(tile, 2) FOR(i, 16) {
        const float k = read(keys, entry(tile, 0, i));
        FOR(half, 2) tiles[tile](half, i) += v[half] * k;
      }
    }
  }

  // Starts its products, which must finish before `values` change.
  INLINE void advance(float decay, Operand& values, const Tile (&keys)[2]) {
    FOR(tile, 2) FOR(i, 32) tiles[tile].items[i] *= decay;
    begin(values, tiles[0], tiles[1]);
    FOR(tile, 2) product<ADD, COLUMNS>(tiles[tile], values, keys[tile]);
    commit_products();
  }
};

// Half of a chunk's state, as a `Tile` has it.
INLINE void save_tile(BFloat* states, i64 job, int tile, const Operand& numbers) {
  Tile* place = reinterpret_cast<Tile*>(states) + 2 * job + tile;
  u32* first = reinterpret_cast<u32*>(place->lines + 128 * slab()) + lane_index();
  FOR(i, 16) store(first + (i % 2 * 8 + i / 2) * 32, numbers.words[i]);
}

// From the last chunk's keys. An empty sequence keeps its cache.
INLINE void save_last_keys(BFloat* k, const Arguments& a, int sequence, int head, int count,
                           Tile (&keys)[2]) {
  const int tile = member_index() / 64, row = member_index() % 64;
  const int token = (count - 1) & (TOKENS - 1);
  FOR(rank, RANK) {
    const i64 offset = key_offset(sequence, rank, head) + state_column(tile, row);
    const int i = rank * OWN + token % OWN, column = i / 2 * 8 + token / OWN * 2 + i % 2;
    const BFloat kept = a.has_state && !count ? load(a.k + offset) : BFloat{};
    store(k + offset, count ? keys[tile].at(row, column) : kept);
  }
}
