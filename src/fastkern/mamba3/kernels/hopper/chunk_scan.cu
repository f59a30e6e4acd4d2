// Carries one head's state through its sequence's chunks, and gates each chunk's result. If it
// `saves`, it also does chunk_states.cu's walk forwards.
#include "state.cuh"

struct Stage {
  // z makes way for y.
  TokenTile x, z;
  Scalars scalars;
};

struct Shared {
  Tile queries[2], keys[2], scores;
  Stage stages[2];
  NormalizedLines normalized[2];
  // By quad, to spare registers.
  Biases biases[2][32];
};

INLINE void save_last_x(const Arguments& a, int head, const Sequence& tokens) {
  if (thread_index() >= HEADDIM) return;
  const i64 offset = i64(block_index()) * HEADDIM + thread_index();
  const i64 last = (tokens.first_token + tokens.count - 1) * WIDTH + X_OFFSET;
  const BFloat* from =
      tokens.count ? a.projected + last + head * HEADDIM + thread_index() : a.v + offset;
  store(a.new_v + offset, tokens.count || a.has_state ? load(from) : BFloat{});
}

KERNEL void chunk_scan(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  const int sequence = block_index() / HEADS, head = block_index() % HEADS;
  wait_for_predecessor();
  release_successor();
  const Sequence tokens(a, sequence);
  const int chunks = cdiv(tokens.count, TOKENS);

  Angles angles;
  const auto job = [&](int chunk) { return i64(tokens.first_slot + chunk) * HEADS + head; };
  const auto fetch_inputs = [&](int chunk) {
    Stage& stage = shared.stages[chunk & 1];
    const BFloat* z = a.projected + (tokens.first_token + chunk * TOKENS) * WIDTH + head * HEADDIM;
    stage.z.start_copy_from<WIDTH>(z, tokens.count - chunk * TOKENS);
    stage.x.start_copy_from<WIDTH>(z + X_OFFSET, tokens.count - chunk * TOKENS);
    stage.scalars.start_copy_from(a.scalars, job(chunk));
    FOR(side, 2) {
      const int slot = tokens.first_slot + chunk;
      shared.normalized[side].start_copy_from(a.normalized, slot, group_of(head), Side(side));
    }
    commit_copies();
  };
  const auto save_result = [&](int chunk) {
    BFloat* y = a.out + (tokens.first_token + chunk * TOKENS) * INNER + head * HEADDIM;
    shared.stages[chunk & 1].z.copy_to<INNER>(y, tokens.count - chunk * TOKENS);
  };
  if (chunks) fetch_inputs(0), angles.fetch(a.angles, a.starts, job(0));

  Weights x_weights, z_weights, out_weights;
  x_weights.fetch(a.mimo_x, head);
  z_weights.fetch(a.mimo_z, head), out_weights.fetch(a.mimo_o, head);
  const float skip = read(a.D, head);
  if (in_quad() == 0) {
    shared.biases[QUERIES][own_pair()].fetch(a.C_bias, head);
    shared.biases[KEYS][own_pair()].fetch(a.B_bias, head);
  }
  State state;
  state.start(a, sequence, head, tokens);
  sync_warp();

  ROLLED for (int chunk = 0; chunk < chunks; chunk++) {
    Stage& stage = shared.stages[chunk & 1];
    const int next = min(chunk + 1, chunks - 1);
    const Rotation rotation(angles);
    wait_for_copies<0>();
    FOR(side, 2) {
      const Biases biases = shared.biases[side][own_pair()];
      write_keys(side == KEYS ? shared.keys : shared.queries, shared.normalized[side].read(),
                 biases, rotation);
    }
    publish_to_products();
    sync_block();

    Sums scores, out;
    Operand before[] = {rounded(state.tiles[0]), rounded(state.tiles[1])};
    begin(before[0], before[1]);
    product<SET, ROWS, ROWS>(scores, shared.queries[0], shared.keys[0]);
    product<ADD, ROWS, ROWS>(scores, shared.queries[1], shared.keys[1]);
    product<SET, ROWS>(out, before[0], shared.queries[0]);
    product<ADD, ROWS>(out, before[1], shared.queries[1]);
    commit_products();
    if (!IS_MIMO && a.saves) FOR(tile, 2) save_tile(a.states, job(chunk), tile, before[tile]);
    // A thread refills the very lines that it has just saved.
    if (chunk) save_result(chunk - 1);
    if (next > chunk) fetch_inputs(next);
    angles.fetch(a.angles, a.starts, job(next));

    const auto x = stage.x.read();
    Sums weighted = values(x, x_weights);
    stage.scalars.factors[KEYS].scale(weighted);
    Operand to_end = rounded(weighted);
    finish<0>(scores, out);
    state.advance(stage.scalars.whole_decay(), to_end, shared.keys);

    write_masked(shared.scores, scores, stage.scalars);
    stage.scalars.factors[QUERIES].scale(out);
    Sums v = values(x, x_weights);
    FOR(i, 32) out.items[i] += skip * v.items[i];
    Operand operand = rounded_values(x, x_weights);
    finish<0>(state.tiles[0], state.tiles[1]);
    publish_to_products();
    sync_block();

    begin(operand, out);
    product<ADD, COLUMNS>(out, operand, shared.scores);
    commit_products();
    const auto z = stage.z.read();
    finish<0>(out);
    Floats<OWN> y;
    FOR(half, 2) FOR(i, 16) {
      const float gate = silu(z(half, i % OWN) * z_weights(half, i));
      const float term = out(half, i) * out_weights(half, i) * gate;
      y(half, i % OWN) = i < OWN ? term : y(half, i % OWN) + term;
    }
    stage.z.write(y);
  }
  sync_block();
  if (chunks) save_result(chunks - 1);
  state.save(a.new_ssm, sequence, head);
  save_last_keys(a.new_k, a, sequence, head, tokens.count, shared.keys);
  // A copy, as the caller may overwrite the new cache.
  if (!IS_MIMO && a.saves) {
    state.save(a.last_ssm, sequence, head);
    save_last_keys(a.last_k, a, sequence, head, tokens.count, shared.keys);
  }
  save_last_x(a, head, tokens);
}
