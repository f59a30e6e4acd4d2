// Sorted pairs times their experts' packed weights, after `sort_pairs` and `rotate_input`.
//
// A tile is up to TOKENS pairs of one expert, and a task is ROWS rows for one tile. A block takes
// a run of tasks, and a warp does a task alone, in steps along the rows.
// Lane 4 * g + t holds the t-th WORDS words of a step, for rows g and g + 8 and for token g.
#include "codebooks.cuh"
#include "scan.cuh"

constexpr int ROWS = 16 * ROW_TILES, TOKENS = 8 * TOKEN_TILES, HALVES = 2 * ROW_TILES;
constexpr int BYTES = 4 * WORDS, DEPTH = TOKEN_TILES == 1 ? 4 : 2;

// Where each expert's pairs and tiles start. One more entry holds the totals.
struct Routing {
  int pairs[MAX_EXPERTS + 1], tiles[MAX_EXPERTS + 1];

  // For one warp, once `pairs` is filled.
  INLINE void count_tiles(int experts) {
    int total = 0;
    if (lane_index() == 0) tiles[0] = 0;
    for (int first = 0; first < experts; first += 32) {
      const int expert = first + lane_index();
      const int count = expert < experts ? pairs[expert + 1] - pairs[expert] : 0;
      const int end = total + sum_up_to_lane(cdiv(count, TOKENS));
      tiles[expert + 1] = end;
      total = shuffle_word(end, 31);
    }
  }

  INLINE int expert_of(int tile, int experts) const {
    int expert = 0;
    UNROLL for (int apart = MAX_EXPERTS / 2; apart; apart /= 2)
      if (tiles[min(expert + apart, experts)] <= tile) expert += apart;
    return expert;
  }
};

struct Shared {
  SharedCodebooks codebooks;
  Routing routing;
};

struct Task {
  int expert, first_row, first_place, count;

  INLINE Task(const Arguments& a, const Routing& routing, u32 index) {
    const u32 across = cdiv(u32(a.out_features), ROWS), tile = index / across;
    expert = routing.expert_of(tile, a.experts), first_row = index % across * ROWS;
    first_place = routing.pairs[expert] + (tile - routing.tiles[expert]) * TOKENS;
    count = min(routing.pairs[expert + 1] - first_place, TOKENS);
  }
};

struct Step {
  Words<WORDS> indices[HALVES][STAGES];
  u32 scales[HALVES];

  // An expert's rows are padded to whole tasks. Columns past the end get a scale of zero.
  INLINE void fetch(const PackedRows& packed, int step) {
    const int in_row = (4 * step + lane_index() % 4) * WORDS;
    FOR(half, HALVES) {
      const int row = 8 * half + lane_index() / 4;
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

// Starts the first 256 bytes of each row on their way to L2.
INLINE void prefetch_rows(const PackedRows& packed) {
  FOR(half, HALVES) FOR(stage, STAGES) {
    const int in_row = min(lane_index() % 4 * 16, packed.row_words - 1);
    prefetch(packed.indices(stage, (8 * half + lane_index() / 4) * packed.row_words + in_row));
  }
}

INLINE void run(const Arguments& a, const SharedCodebooks& codebooks, const Task& task,
                bool is_few) {
  const int stacked_row = task.expert * int(a.expert_rows) + task.first_row;
  const PackedRows packed(a, stacked_row);
  const int steps = cdiv(packed.row_words, 4 * WORDS);
  Step next;
  next.fetch(packed, 0);
  if (is_few) prefetch_rows(packed);
  // Places past the end repeat the last, and are not stored.
  u32 pairs[TOKEN_TILES];
  FOR(t, TOKEN_TILES) {
    const int place = task.first_place + min(8 * t + lane_index() / 4, task.count - 1);
    pairs[t] = load_from_l2(a.order + place);
  }
  float row_scales[HALVES];
  FOR(half, HALVES)
    row_scales[half] = load(a.row_scales + stacked_row + 8 * half + lane_index() / 4);

  // `rotate_input` released this kernel after its own wait, so all but its results could be read.
  wait_for_predecessor();
  release_successor();
  const Half* inputs[TOKEN_TILES];
  float factors[TOKEN_TILES];
  FOR(t, TOKEN_TILES) {
    const u32 token = pairs[t] / u32(a.repeats);
    const u64 vector = u64(token / 8) * steps * BYTES * 32 + token % 8 * 4 + lane_index() % 4;
    inputs[t] = a.rotated + vector * D_SUB;
    factors[t] = load(a.factors + token);
  }
  // A ring that runs DEPTH indices ahead.
  Words<4> tokens[DEPTH][TOKEN_TILES];
  const auto fetch_tokens = [&](int step, int byte) {
    const u32 vector = BYTES * min(step + byte / BYTES, steps - 1) + byte % BYTES;
    FOR(t, TOKEN_TILES) tokens[byte % DEPTH][t] = load_as<Words<4>>(inputs[t] + vector * 256);
  };

  float sums[ROW_TILES][TOKEN_TILES][4] = {};
  FOR(byte, DEPTH) fetch_tokens(0, byte);
  ROLLED for (int step = 0; step < steps; step++) {
    const Step now = next;
    if (step + 1 < steps) next.fetch(packed, step + 1);
    FOR(byte, BYTES) {
      FOR(r, ROW_TILES) {
        const Entry upper = now.weights(codebooks, 2 * r, byte);
        const Entry lower = now.weights(codebooks, 2 * r + 1, byte);
        FOR(k, 2) FOR(t, TOKEN_TILES) {
          const auto& token = tokens[byte % DEPTH][t];
          const Words<4> weights{upper[2 * k], lower[2 * k], upper[2 * k + 1], lower[2 * k + 1]};
          multiply(Half{}, sums[r][t], weights, {token[2 * k], token[2 * k + 1]});
        }
      }
      fetch_tokens(step, byte + DEPTH);
    }
  }

  const auto bias = static_cast<const Real*>(a.bias);
  FOR(t, TOKEN_TILES) FOR(odd, 2) {
    const int token = lane_index() % 4 * 2 + odd;
    const u32 pair = shuffle_word(pairs[t], 4 * token);
    const float factor = float_from(shuffle_word(bits_of(factors[t]), 4 * token));
    FOR(half, HALVES) {
      const int row = task.first_row + 8 * half + lane_index() / 4;
      if (8 * t + token >= task.count || row >= a.out_features) continue;
      float total = sums[half / 2][t][half % 2 * 2 + odd] * (row_scales[half] * factor);
      const i64 bias_offset = task.expert * a.bias_strides[0] + row * a.bias_strides[1];
      if (bias) total += to_float(load(bias + bias_offset));
      store_floats<1>(a.out + pair * a.out_strides[0] + row * a.out_strides[1], &total);
    }
  }
}

KERNEL void grouped_product(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  for (int expert = thread_index(); expert <= a.experts; expert += THREADS)
    shared.routing.pairs[expert] = load_from_l2(a.starts + expert);
  shared.codebooks.fill_from(a.codebooks);
  sync_block();
  if (uniform_warp_index() == 0) shared.routing.count_tiles(a.experts);
  sync_block();

  // Neighbouring tasks have the same tokens, which a block's warps then find in L1.
  const u32 tasks = shared.routing.tiles[a.experts] * cdiv(u32(a.out_features), ROWS);
  const u32 share = tasks / block_count(), extra = tasks % block_count(), block = block_index();
  const u32 first = block * share + min(block, extra), count = share + (block < extra);
  // A few warps' own loads are too few to keep the memory busy.
  const bool is_few = count <= WARPS / 2;
  ROLLED for (u32 task = uniform_warp_index(); task < count; task += WARPS)
    run(a, shared.codebooks, Task(a, shared.routing, first + task), is_few);
  // Even without a task, this kernel must not end before its predecessor.
  wait_for_predecessor();
}
