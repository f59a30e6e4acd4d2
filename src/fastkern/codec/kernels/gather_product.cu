// A few tokens times a packed weight. Entries go from shared memory straight into the tensor cores.
//
// A block takes 16 * ROW_TILES rows and 8 * TOKEN_TILES tokens, and its warps share out
// the columns in steps. Lane 4 * g + t holds the t-th WORDS words of a step, for rows g and g + 8.
#include "codebooks.cuh"

constexpr int ROWS = 16 * ROW_TILES, TOKENS = 8 * TOKEN_TILES, HALVES = 2 * ROW_TILES;
constexpr int BYTES = 4 * WORDS, DEPTH = 2;

// Shared memory comes out of L1, which the loads in flight need.
union Shared {
  SharedCodebooks codebooks;
  // Padded so that a warp's fragments spread over the banks.
  float sums[WARPS][TOKENS][ROWS + 4];
};

struct Step {
  Words<WORDS> indices[HALVES][STAGES];
  u32 scales[HALVES];

  // Rows past the end repeat the last, and columns past it get a scale of zero.
  INLINE void fetch(const PackedRows& packed, int rows, int step) {
    const int in_row = (4 * step + lane_index() % 4) * WORDS;
    FOR(half, HALVES) {
      const int row = min(8 * half + lane_index() / 4, rows - 1);
      const u32 word = row * packed.row_words + min(in_row, packed.row_words - WORDS);
      FOR(stage, STAGES) indices[half][stage] = load_as<Words<WORDS>>(packed.indices(stage, word));
      scales[half] = in_row < packed.row_words ? packed.scale(word).bits : 0;
    }
  }

  // The small stages go first, so that only the last sum rounds at the weight's own size.
  INLINE Entry weights(const SharedCodebooks& codebooks, int half, int byte) const {
    Entry total{};
    UNROLL for (int stage = STAGES - 1; stage >= 0; stage--) {
      const Entry entry = codebooks.entry(stage, indices[half][stage][byte / 4], byte % 4);
      FOR(i, 4) total[i] = multiply_add_halves(entry[i], scales[half] * 0x10001u, total[i]);
    }
    return total;
  }
};

INLINE void multiply_tile(const Arguments& a, Shared& shared, int first_row, int first_token) {
  const PackedRows packed(a, first_row);
  const int steps = cdiv(packed.row_words, 4 * WORDS), rows = a.rows - first_row;
  const Half* input = a.rotated + i64(first_token) * steps * 128 * WORDS + lane_index() * 8;
  // A ring that runs DEPTH indices ahead.
  Words<4> tokens[DEPTH][TOKEN_TILES];
  const auto fetch_tokens = [&](int step, int byte) {
    const int vector = BYTES * min(step + byte / BYTES * WARPS, steps - 1) + byte % BYTES;
    FOR(t, TOKEN_TILES) {
      tokens[byte % DEPTH][t] = load_as<Words<4>>(input + u32(BYTES * t * steps + vector) * 256);
    }
  };

  float sums[ROW_TILES][TOKEN_TILES][4] = {};
  Step next;
  next.fetch(packed, rows, warp_index());
  shared.codebooks.fill_from(a.codebooks);
  sync_block();
  // `rotate_input` released this kernel after its own wait, so the weight could be read early.
  wait_for_predecessor();
  release_successor();
  FOR(byte, DEPTH) fetch_tokens(warp_index(), byte);
  ROLLED for (int step = uniform_warp_index(); step < steps; step += WARPS) {
    const Step now = next;
    if (step + WARPS < steps) next.fetch(packed, rows, step + WARPS);
    FOR(byte, BYTES) {
      FOR(r, ROW_TILES) {
        const Entry upper = now.weights(shared.codebooks, 2 * r, byte);
        const Entry lower = now.weights(shared.codebooks, 2 * r + 1, byte);
        FOR(k, 2) FOR(t, TOKEN_TILES) {
          const auto& pairs = tokens[byte % DEPTH][t];
          const Words<4> weights{upper[2 * k], lower[2 * k], upper[2 * k + 1], lower[2 * k + 1]};
          multiply(Half{}, sums[r][t], weights, {pairs[2 * k], pairs[2 * k + 1]});
        }
      }
      fetch_tokens(step, byte + DEPTH);
    }
  }

  constexpr int ROUNDS = cdiv(TOKENS * ROWS, THREADS);
  const int own_row = thread_index() % ROWS, row = min(first_row + own_row, int(a.rows) - 1);
  const auto own_token = [](int round) { return (round * THREADS + thread_index()) / ROWS; };
  const auto bias = static_cast<const Real*>(a.bias);
  const float scale = load(a.row_scales + row);
  const float addend = bias ? to_float(load(bias + row * a.bias_stride)) : 0;
  float factors[ROUNDS];
  FOR(round, ROUNDS) factors[round] = load(a.factors + first_token + own_token(round) % TOKENS);
  sync_block();
  FOR(r, ROW_TILES) FOR(t, TOKEN_TILES) FOR(i, 4) {
    const int token = 8 * t + lane_index() % 4 * 2 + i % 2;
    shared.sums[warp_index()][token][16 * r + i / 2 * 8 + lane_index() / 4] = sums[r][t][i];
  }
  sync_block();
  FOR(round, ROUNDS) {
    const int token = first_token + own_token(round);
    if (own_token(round) >= TOKENS || token >= a.tokens || first_row + own_row >= a.rows) continue;
    float total = 0;
    FOR(warp, WARPS) total += shared.sums[warp][own_token(round)][own_row];
    total = total * (scale * factors[round]) + addend;
    store_floats<1>(a.out + locate(token, a.sizes, a.out_strides) + row * a.out_stride, &total);
  }
}

KERNEL void gather_product(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  const int across = cdiv(int(a.tokens), TOKENS), first_row = block_index() / across * ROWS;
  multiply_tile(a, shared, first_row, block_index() % across * TOKENS);
}
