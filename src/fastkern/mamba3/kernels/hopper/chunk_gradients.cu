// Given the states, each chunk's gradients. A block takes a chunk's heads in turn, so that the
// gradients of B and C, which they share, add up in registers. backward/keys.py explains them.
//
// Four warps take the queries' side: the scanned rows again, and the gradients of z and C. Four
// take the keys' side: those of x and B. The same products serve both, with the roles swapped, and
// so does most code. With a copy for each side, it takes an eighth longer.
#include "terms.cuh"

struct Stage {
  // The first state, and the gradient of the last.
  Tile states[2][2];
  // z and x make way for their gradients.
  TokenTile tokens[2], d_y;
  Scalars scalars;
};

// Its arrays of two are by side.
struct Shared {
  // Queries and keys; the scanned rows' gradient and the values; the scores and their gradient.
  Tile pairs[2][2], channels[2], scores[2];
  Stage stages[2];
  NormalizedLines normalized[2];
  Vector<float, 4> rates[OWN / 4][128];
  // Each warp's part of the gradients of Δ, and of the logarithms of factors on a token's queries,
  // on its keys, and on the last state.
  float d_deltas[8][TOKENS], d_logs[2][4][TOKENS], d_log_state[8];
  // Where query and key are one token's: the scores, and their unmasked gradient.
  Vector<float, RANK> diagonals[2][RANK][TOKENS];
};

// Sums each value over the lanes that differ in bits HIGH to LOW, and hands it to one of them.
template <int HIGH, int LOW, int N, class Take>
INLINE void sum_lanes(const float (&values)[N], Take take, int first = 0, bool takes = true) {
  if constexpr (HIGH < LOW) {
    FOR(i, N) if (takes) take(first + i, values[i]);
  } else if constexpr (N == 1) {
    const float sum[] = {values[0] + shuffle_xor(values[0], HIGH)};
    sum_lanes<HIGH / 2, LOW>(sum, take, first, takes && !(lane_index() & HIGH));
  } else {
    const bool is_upper = lane_index() & HIGH;
    float sums[N / 2];
    FOR(i, N / 2) {
      const float low = values[i], high = values[i + N / 2];
      sums[i] = (is_upper ? high : low) + shuffle_xor(is_upper ? low : high, HIGH);
    }
    sum_lanes<HIGH / 2, LOW>(sums, take, first + is_upper * (N / 2), takes);
  }
}

INLINE void sum_by_token(float (&sums)[TOKENS], const float (&values)[OWN]) {
  sum_lanes<16, 4>(values, [&](int i, float sum) { sums[own_token(i)] = sum; });
}

// A thread's terms of the gradient of `Weights`.
struct WeightTerms {
  float items[2 * RANK];

  // Adding to -0 changes nothing, so the compiler drops it.
  INLINE WeightTerms() { FOR(i, 2 * RANK) items[i] = -0.0f; }
  INLINE float& operator()(int half, int i) { return items[half * RANK + i / OWN]; }
  // `first` is the place of the thread's upper row at rank 0.
  template <int HALF_STRIDE, int RANK_STRIDE>
  INLINE void add_to(float* first) const {
    sum_lanes<2, 1>(items, [&](u32 i, float sum) {
      accumulate(first + i / RANK * HALF_STRIDE + i % RANK * RANK_STRIDE, sum);
    });
  }
};

// A block's heads, and its row of each parameter's parts. It adds every `rows`-th chunk to that.
struct Share {
  int row, head_block, first_head;

  // Pinned, so that it is worked out where it is needed and takes no registers in between.
  INLINE Share(const Arguments& a) {
    u32 block = block_index();
    pin(block);
    row = uniform(block / u32(a.head_blocks));
    head_block = block - row * a.head_blocks, first_head = head_block * a.block_heads;
  }
};

INLINE float* head_part(void* parts, int row, int head, int size) {
  return static_cast<float*>(parts) + (i64(row) * HEADS + head) * size;
}

// The gradients of the logarithm of a factor on the state, and of an angle that turns a pair of it.
struct StateTerms { float along, across; };

// Of what the last state keeps of the first, before its decay. One lane of each quad has them.
INLINE StateTerms kept_terms(const Tile& state, const Tile& d_state) {
  float by_member[2][4] = {};
  FOR(step, 4) {
    const int block = lane_index() / 8;
    const int line = ((2 * step + block / 2) * 8 + 2 * slab() + block % 2) * 8 + lane_index() % 8;
    const Words<4> own = load_fragments<true>(state.lines + line);
    const Words<4> d = load_fragments<true>(d_state.lines + line);
    FOR(k, 2) FOR(member, 2)
      multiply(BFloat{}, by_member[member], own[2 * k], own[2 * k + 1], d[2 * k + member]);
  }
  const auto diagonal = [&](int member, int d_member) {
    const float* two = by_member[d_member] + 2 * member;
    return in_quad() != quad() / 2 ? 0 : quad() % 2 ? two[1] : two[0];
  };
  return {diagonal(0, 0) + diagonal(1, 1), diagonal(0, 1) - diagonal(1, 0)};
}

// Adds the gradient of an angle that turns column i's pair.
INLINE float add_across(float sum, const Operand& pairs, Sums& d_pairs, int i) {
  return sum + pairs(0, i) * d_pairs(1, i) - pairs(1, i) * d_pairs(0, i);
}

// Finishes the sums that `Walk::head_gradients` has left in shared memory, two warps each.
INLINE void save_token_terms(const Arguments& a, i64 job, int last, float* partial_D) {
  const Shared& shared = shared_memory<Shared>();
  const int task = uniform_warp_index() / 2, member = member_index() % 64, token = member % TOKENS;
  float sum = 0;
  if (task == 3) {
    float trace = 0;
    FOR(rank, RANK) {
      const auto scores = shared.diagonals[QUERIES][rank][token];
      const auto d_scores = shared.diagonals[KEYS][rank][token];
      FOR(other, RANK) sum += scores[other] * d_scores[other];
      // One warp takes all tokens' terms of D.
      FOR(i, cdiv(TOKENS, 32)) trace += shared.diagonals[KEYS][rank][token ^ 32 * i][rank];
    }
    trace = sum_across<min(TOKENS, 32)>(trace);
    if (member == 0) accumulate(partial_D, trace);
  } else if (task == 2) {
    FOR(warp, 8) sum += PI * shared.d_deltas[warp][token];
  } else {
    FOR(warp, 4) sum += shared.d_logs[task][warp][token];
    // Every token's decay scales the last state, as it does the last query.
    float state = 0;
    FOR(warp, 8) state += shared.d_log_state[warp];
    sum += task == QUERIES && token == last ? state : 0;
  }
  float* terms = task == KEYS ? a.d_log_key : a.d_log_query;
  if (task >= 2) terms = task == 2 ? a.d_delta : a.d_log_own;
  if (member < TOKENS) store(terms + job * TOKENS + token, sum);
}

// One side's walk over the heads of one chunk.
struct Walk {
  const Arguments& a;
  Shared& shared;
  const Chunk& chunk;
  const Side side;
  const int slot, row;

  Sums d_normalized[2] = {};
  float d_rates[OWN] = {};
  // The next head's. The weights are those of z and the output, or of x.
  Angles angles;
  Biases biases;
  Weights weights[2] = {};

  INLINE i64 job(int head) const { return i64(slot) * HEADS + head; }
  INLINE i64 token_offset(int head, int which) const {
    return chunk.first_token * WIDTH + which * X_OFFSET + head * HEADDIM;
  }
  INLINE i64 in_cache(int head) const { return i64(chunk.sequence) * HEADS + head; }
  INLINE bool has_last_token() const {
    return __builtin_expect(side == KEYS && chunk.left <= TOKENS, 0);
  }
  // This thread's index for it.
  INLINE int last_token() const { return chunk.left - 1 - member_index() % 4 * OWN; }

  // The keys' side moves both sides' tiles, as it has no gate to compute.
  INLINE void fetch_inputs(int head) {
    Stage& stage = shared.stages[head & 1];
    FOR(each, 2) {
      const Tile* states = reinterpret_cast<const Tile*>(each == QUERIES ? a.states : a.d_states);
      FOR(tile, 2) stage.states[each][tile].start_copy_from(states + 2 * job(head) + tile);
      stage.tokens[each].start_copy_from<WIDTH>(a.projected + token_offset(head, each), chunk.left);
    }
    const BFloat* d_y = a.d_y + chunk.first_token * INNER + head * HEADDIM;
    stage.d_y.start_copy_from<INNER>(d_y, chunk.left);
    stage.scalars.start_copy_from(a.scalars, job(head));
  }

  INLINE void fetch_parameters(int head) {
    angles.fetch(a.angles, a.starts, job(head));
    if (side == KEYS) {
      biases.fetch(a.B_bias, head), weights[0].fetch(a.mimo_x, head);
    } else {
      biases.fetch(a.C_bias, head);
      weights[0].fetch(a.mimo_z, head), weights[1].fetch(a.mimo_o, head);
    }
  }

  // The values, or the gradient of the scanned rows.
  INLINE void write_channels(Stage& stage) {
    const auto tokens = stage.tokens[side].read();
    if (side == KEYS) return shared.channels[KEYS].write(rounded_values(tokens, weights[0]));
    const auto d_y = stage.d_y.read();
    if (IS_MIMO)
      return shared.channels[QUERIES].write(rounded(gated(d_y, tokens, weights[0], weights[1])));
    // With one rank, z's gradient is the scanned row times a factor, which takes z's place.
    Sums d_out;
    Floats<OWN> factors;
    FOR(half, 2) FOR(i, OWN) {
      const float share = fast_sigmoid(tokens(half, i)), d_gated = d_y(half, i) * share;
      d_out(half, i) = d_gated * tokens(half, i);
      factors(half, i) = d_gated + d_out(half, i) * (1 - share);
    }
    shared.channels[QUERIES].write(rounded(d_out));
    stage.tokens[QUERIES].write(factors);
  }

  INLINE void write_scores(Sums& scores, const Scalars& scalars) {
    const Diagonal raw(scores), written = write_masked(shared.scores[side], scores, scalars);
    // The scores are rounded as in the products, so that they cancel against the keys' terms.
    FOR(half, 2) {
      Vector<float, RANK> own;
      FOR(rank, RANK)
        own[rank] = side == QUERIES ? written.halves[half][rank] : raw.halves[half][rank];
      if (Diagonal::is_own()) shared.diagonals[side][Diagonal::rank()][Diagonal::token(half)] = own;
    }
  }

  INLINE void add_weight_terms(const WeightTerms& terms, void* parts, int head) {
    terms.add_to<8, HEADDIM>(head_part(parts, row, head, RANK * HEADDIM) + own_row(0));
  }

  // From the scanned rows to z's gradient, or from the values' gradient to x's.
  INLINE void tokens_backward(Stage& stage, Sums& rows, int head) {
    Floats<OWN> d_tokens;
    if constexpr (IS_MIMO) {
      const auto tokens = stage.tokens[side].read();
      if (side == QUERIES) gate_backward(rows, tokens, stage.d_y.read(), head);
      WeightTerms d_weights;
      FOR(half, 2) FOR(i, 16) {
        const float term = rows(half, i) * weights[0](half, i);
        d_tokens(half, i % OWN) = i < OWN ? term : d_tokens(half, i % OWN) + term;
        d_weights(half, i) += rows(half, i) * tokens(half, i % OWN);
      }
      add_weight_terms(d_weights, side == KEYS ? a.partial_mimo_x : a.partial_mimo_z, head);
    } else {
      FOR(half, 2) FOR(i, OWN) d_tokens(half, i) = rows(half, i);
      if (side == QUERIES) {
        const auto factors = stage.tokens[QUERIES].read();
        FOR(half, 2) FOR(i, OWN) d_tokens(half, i) *= factors(half, i);
      }
    }
    if (has_last_token()) FOR(half, 2) {
      const float d_last = read(a.d_new_v, in_cache(head) * HEADDIM + own_row(half));
      const int last = last_token();
      FOR(i, OWN) d_tokens(half, i) += i == last ? d_last : 0;
    }
    stage.tokens[side].write(d_tokens);
  }

  // Replaces MIMO's scanned rows with the gradient of the weighted z.
  INLINE void gate_backward(Sums& rows, const Rounded<OWN>& z, const Rounded<OWN>& d_y, int head) {
    WeightTerms d_weights;
    FOR(half, 2) FOR(i, 16) {
      const float weighted = z(half, i % OWN) * weights[0](half, i), share = fast_sigmoid(weighted);
      const float gate = weighted * share, d_gated = d_y(half, i % OWN) * rows(half, i);
      rows(half, i) = d_gated * weights[1](half, i) * (share + gate - gate * share);
      d_weights(half, i) += d_gated * gate;
    }
    add_weight_terms(d_weights, a.partial_mimo_o, head);
  }

  // `rest` is this thread's part of the gradient of an angle that turns all later chunks.
  INLINE void angles_backward(Sums& d_pairs, const Scalars& scalars, float rest) {
    const Operand pairs = shared.pairs[side][0].read();
    float d_turns[OWN], delta[OWN], sum = 0, after = sum_across<4>(rest);
    UNROLL for (int i = OWN - 1; i >= 0; i--) {
      FOR(rank, RANK) sum = add_across(sum, pairs, d_pairs, rank * OWN + i);
      d_turns[i] = sum;
    }
    FOR(level, 2) {
      const float other = shuffle_xor(sum, 1 << level);
      after += in_quad() >> level & 1 ? 0 : other, sum += other;
    }
    scalars.delta.read(delta);
    FOR(run, OWN / 4) {
      const Vector<float, 4> rates = shared.rates[run][thread_index() % 128];
      FOR(k, 4) {
        const int i = 4 * run + k;
        d_rates[i] += (d_turns[i] + after) * delta[i];
        d_turns[i] = (d_turns[i] + after) * rates[k];
      }
    }
    sum_by_token(shared.d_deltas[warp_index()], d_turns);
  }

  // From the gradient of one tile of the queries or keys to those of C or B and of their bias.
  template <int TILE>
  INLINE void pairs_backward(Sums& d_pairs, const Rotation& rotation, int head) {
    if (has_last_token()) {
      const i64 offset = (i64(chunk.sequence) * RANK * HEADS + head) * D_STATE;
      const BFloat* d_last = a.d_new_k + offset + state_column(TILE, own_row(0));
      const int last = last_token();
      FOR(half, 2) FOR(rank, RANK) {
        const float term = read(d_last, rank * HEADS * D_STATE + state_column(0, 8 * half));
        FOR(i, OWN) d_pairs(half, rank * OWN + i) += i == last ? term : 0;
      }
    }
    if (TILE == 0) FOR(i, 16) {
      const float first = d_pairs(0, i), second = d_pairs(1, i);
      const float cos = rotation.cos[i % OWN], sin = rotation.sin[i % OWN];
      d_pairs(0, i) = first * cos + second * sin, d_pairs(1, i) = second * cos - first * sin;
    }
    WeightTerms d_bias;
    FOR(half, 2) FOR(i, 16) {
      d_bias(half, i) += d_pairs(half, i);
      d_normalized[TILE](half, i) += d_pairs(half, i);
    }
    float* part =
        head_part(side == KEYS ? a.partial_B_bias : a.partial_C_bias, row, head, RANK * D_STATE);
    d_bias.add_to<IS_MIMO ? D_STATE / 2 : 1, D_STATE>(part + state_column(TILE, own_row(0)));
  }

  // Adds `first`'s product with the scores or their gradient, over the other side's rows.
  INLINE void add_through(Sums& sums, const Tile& first, const Tile& scores) {
    if (side == QUERIES) {
      begin(sums);
      product<ADD, COLUMNS, COLUMNS>(sums, first, scores);
      commit_products();
    } else {
      begin(sums);
      product<ADD, COLUMNS, ROWS>(sums, first, scores);
      commit_products();
    }
  }

  INLINE void head_gradients(int head, int next) {
    Stage& stage = shared.stages[head & 1];
    const auto& states = stage.states[side];
    const PerToken& factors = stage.scalars.factors[side];
    const float skip = read(a.D, head);
    const float d_end_angle = load(a.d_end_angle + in_cache(head) * ANGLES + own_pair());
    const Rotation rotation(angles);
    write_keys(shared.pairs[side], shared.normalized[side].read(), biases, rotation);
    write_channels(stage);
    if (side == KEYS && next > head) fetch_inputs(next), commit_copies();
    const StateTerms kept = kept_terms(stage.states[QUERIES][side], stage.states[KEYS][side]);
    float along = kept.along * stage.scalars.whole_decay();
    float rest = side == QUERIES ? d_end_angle / 4 - kept.across * stage.scalars.whole_decay() : 0;
    publish_to_products();
    sync_block();

    // What passes through the state.
    Sums scores, rows, turning, plain;
    if (side == QUERIES) {
      begin();
      product<SET, ROWS, ROWS>(scores, shared.pairs[QUERIES][0], shared.pairs[KEYS][0]);
      product<ADD, ROWS, ROWS>(scores, shared.pairs[QUERIES][1], shared.pairs[KEYS][1]);
      commit_products();
    } else {
      begin();
      product<SET, ROWS, ROWS>(scores, shared.channels[QUERIES], shared.channels[KEYS]);
      commit_products();
    }
    finish<0>(scores);
    begin();
    product<SET, COLUMNS, ROWS>(rows, states[0], shared.pairs[side][0]);
    product<ADD, COLUMNS, ROWS>(rows, states[1], shared.pairs[side][1]);
    commit_products();
    write_scores(scores, stage.scalars);
    begin();
    product<SET, ROWS, ROWS>(turning, states[0], shared.channels[side]);
    commit_products();
    finish<1>(rows);
    factors.scale(rows);
    finish<0>(turning);
    factors.scale(turning);
    if (side == KEYS) {
      const Operand v = shared.channels[KEYS].read(), keys = shared.pairs[KEYS][0].read();
      float added = 0;
      FOR(half, 2) FOR(i, 16) along += v(half, i) * rows(half, i);
      FOR(i, 16) added = add_across(added, keys, turning, i);
      rest = -added;
    }
    along = sum_across<32>(along);
    if (lane_index() == 0) shared.d_log_state[warp_index()] = along;
    publish_to_products();
    sync_block();

    // What passes through the scores.
    add_through(rows, shared.channels[1 - side], shared.scores[QUERIES]);
    const Operand own = shared.channels[side].read(), others = shared.channels[1 - side].read();
    finish<0>(rows);
    add_through(turning, shared.pairs[1 - side][0], shared.scores[KEYS]);
    float d_logs[OWN] = {};
    FOR(half, 2) FOR(i, 16) {
      d_logs[i % OWN] += own(half, i) * rows(half, i);
      rows(half, i) += skip * others(half, i);
    }
    sum_by_token(shared.d_logs[side][slab()], d_logs);
    tokens_backward(stage, rows, head);

    finish<0>(turning);
    begin();
    product<SET, ROWS, ROWS>(plain, states[1], shared.channels[side]);
    commit_products();
    angles_backward(turning, stage.scalars, rest);
    finish<0>(plain);
    factors.scale(plain);
    add_through(plain, shared.pairs[1 - side][1], shared.scores[KEYS]);
    fetch_parameters(next);
    pairs_backward<0>(turning, rotation, head);
    finish<0>(plain);
    pairs_backward<1>(plain, rotation, head);
  }

  // For backward/norms.py and backward/coefficients.py.
  INLINE void save_sums(i64 block) {
    float* d_own = (side == KEYS ? a.d_B : a.d_C) + block * (64 * D_STATE) + own_pair();
    d_own += member_index() % 4 * (16 * D_STATE);
    FOR(tile, 2) FOR(half, 2) FOR(i, 16) {
      const int place = (i % OWN * RANK + i / OWN) * D_STATE + 64 * half + 32 * tile;
      store(d_own + place, d_normalized[tile](half, i));
    }
    float* d_rate = a.d_rates + (2 * block + side) * (TOKENS * ANGLES) + own_pair();
    d_rate += member_index() % 4 * (OWN * ANGLES);
    FOR(i, OWN) store(d_rate + i * ANGLES, PI * d_rates[i]);
  }

  INLINE void run(int first_head, int last_head) {
    shared.normalized[side].start_copy_from(a.normalized, slot, group_of(first_head), side);
    if (side == KEYS) fetch_inputs(first_head);
    commit_copies();
    fetch_parameters(first_head);
    if (side == KEYS) {
      float rates[OWN];
      fetch_rates(rates, a.projected + chunk.first_token * WIDTH, chunk.left);
      FOR(i, OWN) shared.rates[i / 4][thread_index() % 128][i % 4] = rates[i];
    }
    wait_for_copies<0>();
    sync_block();
    ROLLED for (int head = first_head; head <= last_head; head++) {
      head_gradients(head, min(head + 1, last_head));
      wait_for_copies<0>();
      sync_block();
      if (side == KEYS) FOR(each, 2) {
        TokenTile& d_tokens = shared.stages[head & 1].tokens[each];
        d_tokens.copy_to<WIDTH>(a.d_projected + token_offset(head, each), chunk.left);
      }
      save_token_terms(a, job(head), min(chunk.left, TOKENS) - 1,
                       head_part(a.partial_D, row, head, 1));
    }
  }
};

INLINE void clear_parts(const Arguments& a) {
  const Share share(a);
  const auto clear = [&](void* parts, int size) {
    float* first = head_part(parts, share.row, share.first_head, size);
    const int count = a.block_heads * size;
    ROLLED for (int done = 0; done < count; done += THREADS)
      if (done + thread_index() < count) store(first + done + thread_index(), 0.0f);
  };
  clear(a.partial_D, 1);
  clear(a.partial_B_bias, RANK * D_STATE), clear(a.partial_C_bias, RANK * D_STATE);
  if (IS_MIMO) {
    clear(a.partial_mimo_x, RANK * HEADDIM);
    clear(a.partial_mimo_z, RANK * HEADDIM), clear(a.partial_mimo_o, RANK * HEADDIM);
  }
}

KERNEL void chunk_gradients(const Arguments a) {
  wait_for_predecessor();
  release_successor();
  clear_parts(a);
  const Side side = Side(uniform_warp_index() / 4);
  ROLLED for (int turn = 0; turn * a.rows < a.slots; turn++) {
    const Share share(a);
    const int slot = turn * a.rows + share.row;
    if (slot >= a.slots) break;
    const Chunk chunk(a, slot);
    if (chunk.left <= 0) continue;
    Walk walk{a, shared_memory<Shared>(), chunk, side, slot, share.row};
    walk.run(share.first_head, share.first_head + a.block_heads - 1);
    walk.save_sums(i64(slot) * a.head_blocks + Share(a).head_block);
  }
}
