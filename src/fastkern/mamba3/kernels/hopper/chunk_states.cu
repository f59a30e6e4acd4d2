// The sequential part of the backward pass. One block stores a head's state at each chunk's start.
// Another walks backwards with queries for keys, and stores the state's gradient at each chunk's
// end. If chunk_scan.cu has saved the states, there is only that one.
#include "state.cuh"

struct Stage {
  Tile keys[2];
  // x, or z and the gradient of y.
  TokenTile tokens[2];
  Scalars scalars;
};

struct Shared {
  Stage stages[2];
};

template <Side SIDE>
INLINE void walk(const Arguments& a, int sequence, int head) {
  auto& stages = shared_memory<Shared>().stages;
  const Sequence tokens(a, sequence);
  const int chunks = cdiv(tokens.count, TOKENS);
  const auto chunk_at = [&](int turn) { return SIDE == KEYS ? turn : chunks - 1 - turn; };
  const auto job = [&](int turn) { return i64(tokens.first_slot + chunk_at(turn)) * HEADS + head; };

  Angles angles;
  Normalized normalized;
  const auto fetch_keys = [&](int turn) {
    angles.fetch(a.angles, a.starts, job(turn));
    normalized.fetch(a.normalized, tokens.first_slot + chunk_at(turn), group_of(head), SIDE);
  };
  const auto fetch_inputs = [&](int turn) {
    Stage& stage = stages[turn & 1];
    const int done = chunk_at(turn) * TOKENS, left = tokens.count - done;
    const i64 first = tokens.first_token + done;
    const BFloat* z = a.projected + first * WIDTH + head * HEADDIM;
    stage.tokens[0].start_copy_from<WIDTH>(SIDE == KEYS ? z + X_OFFSET : z, left);
    if (SIDE == QUERIES)
      stage.tokens[1].start_copy_from<INNER>(a.d_y + first * INNER + head * HEADDIM, left);
    stage.scalars.start_copy_from(a.scalars, job(turn));
    commit_copies();
  };
  if (chunks) fetch_inputs(0), fetch_keys(0);

  Biases biases;
  Weights weights[2];
  State state;
  if (SIDE == KEYS) {
    biases.fetch(a.B_bias, head), weights[0].fetch(a.mimo_x, head);
    state.start(a, sequence, head, tokens);
  } else {
    biases.fetch(a.C_bias, head);
    weights[0].fetch(a.mimo_z, head), weights[1].fetch(a.mimo_o, head);
    state.fetch(a.d_new_ssm, sequence, head);
  }

  ROLLED for (int turn = 0; turn < chunks; turn++) {
    Stage& stage = stages[turn & 1];
    write_keys(stage.keys, normalized, biases, Rotation(angles));
    wait_for_copies<0>();
    publish_to_products();
    sync_block();
    if (turn + 1 < chunks) fetch_inputs(turn + 1);
    fetch_keys(min(turn + 1, chunks - 1));
    FOR(tile, 2)
      save_tile(SIDE == KEYS ? a.states : a.d_states, job(turn), tile, rounded(state.tiles[tile]));

    const auto first = stage.tokens[0].read();
    Sums rows = SIDE == KEYS ? values(first, weights[0])
                             : gated(stage.tokens[1].read(), first, weights[0], weights[1]);
    stage.scalars.factors[SIDE].scale(rows);
    Operand operand = rounded(rows);
    state.advance(stage.scalars.whole_decay(), operand, stage.keys);
    finish<0>(state.tiles[0], state.tiles[1]);
  }

  if (SIDE == KEYS) {
    state.save(a.last_ssm, sequence, head);
    save_last_keys(a.last_k, a, sequence, head, tokens.count, stages[(chunks - 1) & 1].keys);
  } else if (a.has_state) {
    state.save(a.d_ssm, sequence, head);
  }
}

KERNEL void chunk_states(const Arguments a) {
  const int whole = block_index() >> (a.directions - 1);
  wait_for_predecessor();
  release_successor();
  if (block_index() & (a.directions - 1)) walk<KEYS>(a, whole / HEADS, whole % HEADS);
  else walk<QUERIES>(a, whole / HEADS, whole % HEADS);
}
