// Sorted pairs times their experts' packed weights, after `sort_pairs` and `rotate_input`.
//
// A tile is up to TOKENS pairs of one expert, and a task is ROWS rows for one tile. A block takes
// a run of tasks, and a warp does a task alone, in steps along the rows.
// Unless `is_sorted`, nothing has sorted the pairs, and each is a tile of its own.
// Lane 4 * g + t holds the t-th WORDS words of a step, for rows g and g + 8 and for token g.
#include "grid.cuh"
#include "scan.cuh"

constexpr int ROWS = 16 * ROW_TILES, TOKENS = 8 * TOKEN_TILES, HALVES = 2 * ROW_TILES;
constexpr int BYTES = 4 * WORDS, STEP_VECTORS = 32 * BYTES, DEPTH = TOKEN_TILES == 1 ? 4 : 2;

// The larger tiles have no register for the other case, and never meet it.
INLINE bool is_sorted(const Arguments& a) { return TOKEN_TILES > 1 || a.is_sorted; }

// Where each expert's pairs and tiles start. One more entry holds the totals.
struct Routing {
  int pairs[MAX_EXPERTS + 1];
  union {
    int tiles[MAX_EXPERTS + 1];
    // Of unsorted pairs, which are fewer than the experts. It is -1 if the index names none.
    int expert_of_pair[MAX_EXPERTS + 1];
  };

  // All threads call it, and a barrier must follow.
  INLINE void fill(const Arguments& a) {
    if (is_sorted(a)) {
      for (int expert = thread_index(); expert <= a.experts; expert += THREADS)
        pairs[expert] = load_from_l2(a.starts + expert);
      return;
    }
    for (int pair = thread_index(); pair < a.pairs; pair += THREADS) {
      const auto words = reinterpret_cast<const int*>(a.index + pair * a.index_stride);
      const u32 low = load_from_l2(words), high = sizeof *a.index > 4 ? load_from_l2(words + 1) : 0;
      expert_of_pair[pair] = high == 0 && low < u32(a.experts) ? low : -1;
    }
  }

  // For one warp, once `pairs` is filled. Returns the total.
  INLINE int count_tiles(int experts) {
    int total = 0;
    if (lane_index() == 0) tiles[0] = 0;
    for (int first = 0; first < experts; first += 32) {
      const int expert = first + lane_index();
      const int count = expert < experts ? pairs[expert + 1] - pairs[expert] : 0;
      const int end = total + sum_up_to_lane(cdiv(count, TOKENS));
      tiles[expert + 1] = end;
      total = shuffle_word(end, 31);
    }
    return total;
  }

  INLINE int expert_of(int tile, int experts) const {
    int expert = 0;
    UNROLL for (int apart = MAX_EXPERTS / 2; apart; apart /= 2)
      if (tiles[min(expert + apart, experts)] <= tile) expert += apart;
    return expert;
  }
};

struct Shared {
  Tables tables;
  Routing routing;
  // The block's tasks. They wait here, since no tile has a register to spare.
  u32 first_task, end_task;

  // For one warp.
  INLINE void choose_tasks(const Arguments& a, u32 tiles) {
    const u32 tasks = tiles * cdiv(u32(a.out_features), ROWS);
    // Neighbouring tasks have the same tokens, which a block's warps then find in L1.
    const u32 share = tasks / block_count(), extra = tasks % block_count(), block = block_index();
    const u32 first = block * share + min(block, extra);
    if (lane_index() == 0) first_task = first, end_task = first + share + (block < extra);
  }
};

struct Task {
  int expert, first_row, first_place, count;

  INLINE Task(const Arguments& a, const Routing& routing, u32 index) {
    const u32 across = cdiv(u32(a.out_features), ROWS), tile = index / across;
    first_row = index % across * ROWS;
    if (!is_sorted(a)) {
      expert = routing.expert_of_pair[tile], first_place = tile, count = 1;
      return;
    }
    expert = routing.expert_of(tile, a.experts);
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
      FOR(i, STAGES)
        indices[half][i] = load_as<Words<WORDS>>(packed.indices(Tables::stage(i), word));
      scales[half] = in_row < packed.row_words ? packed.scale(word).bits : 0;
    }
  }

  // The grid's tables serve any scales here: which ones a block meets depends on the routing.
  template <bool ON_GRID>
  INLINE Words<4> weights(const Tables& tables, int half, int byte) const {
    u32 words[STAGES];
    FOR(i, STAGES) words[i] = indices[half][i][byte / 4];
    if constexpr (!ON_GRID) return tables.weights(words, byte % 4, scales[half]);
    Words<4> found = tables.grid_weights(words, byte % 4);
    FOR(i, 4) found[i] = multiply_add_halves(found[i], scales[half] * 0x10001u, 0);
    return found;
  }
};

// Starts the first 256 bytes of each row on their way to L2.
INLINE void prefetch_rows(const PackedRows& packed) {
  FOR(half, HALVES) FOR(stage, STAGES) {
    const int in_row = min(lane_index() % 4 * 16, packed.row_words - 1);
    prefetch(packed.indices(stage, (8 * half + lane_index() / 4) * packed.row_words + in_row));
  }
}

// A lane's part of a task. Places past a tile's end repeat its last, and are not stored.
struct Lane {
  u32 pairs[TOKEN_TILES];
  float factors[TOKEN_TILES], row_scales[HALVES];
  float sums[ROW_TILES][TOKEN_TILES][4] = {};

  INLINE void write(const Arguments& a, const Task& task) const {
    const int first_row = task.first_row + lane_index() / 4;
    float addends[HALVES] = {};
    if (const auto bias = static_cast<const Real*>(a.bias)) FOR(half, HALVES) {
      const int row = min(first_row + 8 * half, int(a.out_features) - 1);
      const i64 offset = u32(task.expert) * a.bias_strides[0] + row * a.bias_strides[1];
      addends[half] = to_float(load(bias + offset));
    }
    // The sums of tokens 2t and 2t + 1 lie in lane t of each four.
    Real* outs[TOKEN_TILES][2];
    float own_factors[TOKEN_TILES][2];
    FOR(t, TOKEN_TILES) FOR(odd, 2) {
      const int lane = 4 * (lane_index() % 4 * 2 + odd);
      outs[t][odd] = a.out + shuffle_word(pairs[t], lane) * a.out_strides[0];
      own_factors[t][odd] = float_from(shuffle_word(bits_of(factors[t]), lane));
    }
    FOR(half, HALVES) {
      const int row = first_row + 8 * half, count = row < int(a.out_features) ? task.count : 0;
      const i64 offset = row * a.out_strides[1];
      FOR(t, TOKEN_TILES) FOR(odd, 2) {
        const float scale = row_scales[half] * own_factors[t][odd];
        const float total = sums[half / 2][t][half % 2 * 2 + odd] * scale + addends[half];
        if (8 * t + lane_index() % 4 * 2 + odd < count)
          store_floats<1>(outs[t][odd] + offset, &total);
      }
    }
  }
};

template <bool ON_GRID>
INLINE void run(const Arguments& a, const Tables& tables, const Task& task, bool is_few) {
  const int stacked_row = task.expert * int(a.expert_rows) + task.first_row, g = lane_index() / 4;
  const PackedRows packed(a, stacked_row);
  const int steps = cdiv(packed.row_words, 4 * WORDS);
  Step next;
  next.fetch(packed, 0);
  if (is_few) prefetch_rows(packed);
  Lane lane;
  FOR(t, TOKEN_TILES) {
    const int place = task.first_place + min(8 * t + g, task.count - 1);
    lane.pairs[t] = is_sorted(a) ? load_from_l2(a.order + place) : place;
  }
  FOR(half, HALVES) lane.row_scales[half] = load(a.row_scales + stacked_row + 8 * half + g);

  // `rotate_input` released this kernel after its own wait, so all but its results could be read.
  wait_for_predecessor();
  release_successor();
  const Words<4>* inputs[TOKEN_TILES];
  FOR(t, TOKEN_TILES) {
    const u32 token = lane.pairs[t] / u32(a.repeats);
    const u64 first = u64(token / 8) * steps * STEP_VECTORS + token % 8 * 4 + lane_index() % 4;
    inputs[t] = reinterpret_cast<const Words<4>*>(a.rotated) + first;
    lane.factors[t] = load(a.factors + token);
  }
  // A ring that runs DEPTH indices ahead. After the last step it reads that one again.
  Words<4> tokens[DEPTH][TOKEN_TILES];
  const auto fetch_tokens = [&](int byte) {
    FOR(t, TOKEN_TILES) tokens[byte % DEPTH][t] = load(inputs[t] + byte % BYTES * 32);
  };

  FOR(byte, DEPTH) fetch_tokens(byte);
  ROLLED for (int step = 1; step <= steps; step++) {
    const Step now = next;
    if (step < steps) next.fetch(packed, step);
    FOR(byte, BYTES) {
      FOR(r, ROW_TILES) {
        const Words<4> upper = now.weights<ON_GRID>(tables, 2 * r, byte);
        const Words<4> lower = now.weights<ON_GRID>(tables, 2 * r + 1, byte);
        FOR(k, 2) FOR(t, TOKEN_TILES) {
          const auto& token = tokens[byte % DEPTH][t];
          const Words<4> weights{upper[2 * k], lower[2 * k], upper[2 * k + 1], lower[2 * k + 1]};
          multiply(Half{}, lane.sums[r][t], weights, {token[2 * k], token[2 * k + 1]});
        }
      }
      if (byte + DEPTH == BYTES) FOR(t, TOKEN_TILES) inputs[t] += step < steps ? STEP_VECTORS : 0;
      fetch_tokens(byte + DEPTH);
    }
  }
  lane.write(a, task);
}

INLINE void write_zeros(const Arguments& a, const Task& task) {
  const int row = task.first_row + lane_index();
  wait_for_predecessor();
  if (lane_index() < ROWS && row < a.out_features)
    store(a.out + task.first_place * a.out_strides[0] + row * a.out_strides[1], Real{});
}

template <bool ON_GRID>
INLINE void run_all(const Arguments& a, const Shared& shared) {
  // The shuffles show the compiler that a warp's lanes branch together.
  u32 index = shuffle_word(shared.first_task + warp_index(), 0);
  ROLLED for (; index < shuffle_word(shared.end_task, 0); index += WARPS) {
    // A few warps' own loads are too few to keep the memory busy.
    const bool is_few = shared.end_task - shared.first_task <= WARPS / 2;
    const Task task(a, shared.routing, index);
    if (!is_sorted(a) && shuffle_word(task.expert < 0, 0)) write_zeros(a, task);
    else run<ON_GRID>(a, shared.tables, task, is_few);
  }
}

KERNEL void grouped_product(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  const auto codebooks = Tables::fetch(a.codebooks);
  shared.routing.fill(a);
  const bool is_on_grid = shared.tables.fill(codebooks, true);
  sync_block();
  if (uniform_warp_index() == 0)
    shared.choose_tasks(a, is_sorted(a) ? shared.routing.count_tiles(a.experts) : a.pairs);
  sync_block();

  // Known to be uniform, the branch lets the tables' address stay in a uniform register.
  // The larger tiles would then spill.
  if (TOKEN_TILES == 1 ? shuffle_word(is_on_grid, 0) : is_on_grid) run_all<true>(a, shared);
  else run_all<false>(a, shared);
  // Even without a task, this kernel must not end before its predecessor.
  wait_for_predecessor();
}
