// From `warpgroup_product`'s sums to its results.
#pragma once
#include "warpgroup_feed.cuh"

// A quad is a thread's sums for two rows and two tokens. Part p finishes quads p, p + PARTS, ...
constexpr int QUADS = TOKENS / 8;
using Sums = float[4 * QUADS];
using Inbox = Vector<float, 4>[GROUPS][cdiv(QUADS, PARTS)][max(PARTS - 1, 1)][128];

INLINE u32 part_of(const Work& work) {
  return PARTS > 1 ? work.rank * COLUMN_GROUPS + work.column_group : 0;
}

// Leaves each part the totals of its own quads. Until then, the inbox may serve as other memory.
INLINE void add_parts(Sums& sums, const Work& work, Inbox& inbox, Mailbox& mailbox) {
  const u32 part = part_of(work), group = warp_index() / 4, thread = thread_index() % 128;
  int block_quads = 0;
  FOR(quad, QUADS) block_quads += quad % PARTS / COLUMN_GROUPS == work.rank;
  mailbox.open(block_quads * (PARTS - 1) * ROW_GROUPS * 128 * 4);
  mailbox.wait_for_others();
  FOR(quad, QUADS) if (quad % PARTS != part) {
    const u32 owner = quad % PARTS, to = group - group % COLUMN_GROUPS + owner % COLUMN_GROUPS;
    const float* own = sums + 4 * quad;
    mailbox.send(owner / COLUMN_GROUPS, inbox[to][quad / PARTS][part - (part > owner)][thread],
                 {own[0], own[1], own[2], own[3]});
  }
  mailbox.receive();
  FOR(quad, QUADS) if (quad % PARTS == part) FOR(sender, PARTS - 1) {
    const Vector<float, 4> other = inbox[group][quad / PARTS][sender][thread];
    FOR(i, 4) sums[4 * quad + i] += other[i];
  }
}

template <int N, class T>
INLINE void store_floats_if(bool is_wanted, T* address, const float (&values)[N]) {
  Packed<T, N> run;
  if constexpr (sizeof(T) == 4) FOR(i, N) run[i] = values[i];
  else if constexpr (N == 1) run[0] = T{u16(pack(T{}, values[0], 0))};
  else run[0] = pack(T{}, values[0], values[1]);
  store_if(is_wanted, reinterpret_cast<Packed<T, N>*>(address), run);
}

// What a tile's results need besides the sums.
struct Results {
  float row_scales[2], factors[cdiv(TOKENS, 32)];
  Real bias[2];
  int row, rows, first_token, tokens;

  INLINE void fetch(const Arguments& a, const Work& work, const Tile& tile) {
    row = tile.first_row + work.lane_row(), rows = tile.rows - work.lane_row();
    first_token = tile.token_tile * TOKENS, tokens = int(a.tokens) - first_token;
    FOR(half, 2) {
      const int inside = min(row + half, int(a.rows) - 1);
      const auto addends = static_cast<const Real*>(a.bias);
      row_scales[half] = load(a.row_scales + inside);
      bias[half] = addends ? load(addends + inside * a.bias_stride) : Real{};
    }
    FOR(i, cdiv(TOKENS, 32))
      factors[i] = load(a.factors + first_token + min(32 * i + lane_index(), tokens - 1));
  }

  INLINE void write(const Arguments& a, const Work& work, const Sums& sums) const {
    if constexpr (SPLITS > 1) {
      float* partials = a.partials + work.split * a.tokens * a.rows + row;
      write(sums, part_of(work), 1, [&](int token) { return partials + token * a.rows; });
    } else {
      Real* out = a.out + row * a.out_stride;
      write(sums, part_of(work), a.out_stride,
            [&](int token) { return out + locate(token, a.sizes, a.out_strides); });
    }
  }

 private:
  // Stores a token's two rows at `place(token)` and `stride` further. With PAIRS, one store can.
  template <class Place>
  INLINE void write(const Sums& sums, u32 part, i64 stride, Place place) const {
    FOR(quad, QUADS) if (quad % PARTS == part) FOR(i, 2) {
      const int token = 8 * quad + lane_index() % 4 * 2 + i;
      const float factor = float_from(shuffle_word(bits_of(factors[quad / 4]), token % 32));
      float totals[2];
      FOR(half, 2) {
        totals[half] = sums[4 * quad + 2 * half + i] * (row_scales[half] * factor);
        if constexpr (SPLITS == 1) totals[half] += to_float(bias[half]);
      }
      const auto to = place(first_token + token);
      if constexpr (PAIRS) store_floats_if<2>(token < tokens && rows > 0, to, totals);
      else FOR(half, 2)
        store_floats_if<1>(token < tokens && half < rows, to + half * stride, {totals[half]});
    }
  }
};
