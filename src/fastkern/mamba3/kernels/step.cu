// One token of one head, in place. A warp takes eight rows of the state and a lane some rotary
// pairs of each. The warps share out the keys and queries.
#include "step.cuh"

constexpr int ROWS = 8;

using StateVector = Vector<float, VECTOR_WIDTH>;

struct Shared {
  // By lane.
  Vector<float, OWN> last_keys[RANK][32], keys[RANK][32], queries[RANK][32];
  float squares[RANK][WARPS];
};

INLINE float of_row(float value, int row) {
  return float_from(shuffle_word(bits_of(value), 4 * row));
}

// Lanes 4r to 4r + 3 get the warp's sum of parts[r].
INLINE float sum_rows(float (&parts)[ROWS]) {
  FOR(level, 3) FOR(i, 4 >> level) {
    const bool is_upper = lane_index() & 16 >> level;
    const float low = parts[i], high = parts[i + (4 >> level)];
    parts[i] = (is_upper ? high : low) + shuffle_xor(is_upper ? low : high, 16 >> level);
  }
  return sum_across<4>(parts[0]);
}

KERNEL void step(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  const i64 sequence = u32(block_index()) / HEADS;
  // The cache's row, and the head's place among all of the cache's.
  i64 slot = sequence, job = block_index();
  const int head = u32(block_index()) % HEADS, first_row = warp_index() * ROWS;
  const int own_row = first_row + lane_index() / 4, channel = min(own_row, HEADDIM - 1);
  const Real* token = a.projected + sequence * a.token_stride;
  const auto place = [&](int row, int i) {
    const int offset = min(first_row + row, HEADDIM - 1) * D_STATE + column(i * VECTOR_WIDTH);
    return reinterpret_cast<StateVector*>(a.ssm + job * (HEADDIM * D_STATE) + offset);
  };
  const auto cached_key = [&](int rank) {
    return a.k + ((slot * RANK + rank) * HEADS + head) * D_STATE;
  };
  const auto per_rank = [&](const auto* weight, int rank) {
    return read(weight, (head * RANK + rank) * HEADDIM + channel);
  };

  const auto store_result = [&](float y) {
    store_floats<1>(a.out + i64(block_index()) * HEADDIM + channel, &y);
  };

  // The op's own projection released this kernel after its wait, so state and slots are ready.
  // The streaming variants fix this choice at compile time, so that their loads start sooner.
  const bool loads_early = STREAMS ? STREAMS_EARLY : a.follows_projection;
  if (!loads_early) wait_for_predecessor();
  if (HAS_SLOTS) {
    slot = read_slot(a, sequence);
    if (!is_live(a, slot)) {
      if (loads_early) wait_for_predecessor();
      if (own_row < HEADDIM && lane_index() % 4 == 0) store_result(0);
      return;
    }
    job = slot * HEADS + head;
  }
  StateVector state[ROWS][OWN / VECTOR_WIDTH];
  FOR(row, ROWS) FOR(i, OWN / VECTOR_WIDTH) {
    state[row][i] = load_once<STREAMS>(place(row, i));
  }
  if (loads_early) wait_for_predecessor();
  release_successor();

  const float z = read(token, head * HEADDIM + channel),
              x = read(token + X_OFFSET, head * HEADDIM + channel);
  const float last_x = read(a.v + job * HEADDIM, channel);
  const float delta = softplus(read(token + DT_OFFSET, head) + read(a.dt_bias, head));
  const float raw_rate = read(token + A_OFFSET, head), trap = read(token + TRAP_OFFSET, head);
  const float decay = decay_of(raw_rate, delta, a.A_floor);
  float x_weights[RANK], gates[RANK];
  FOR(rank, RANK) {
    const float gate = z * per_rank(a.mimo_z, rank);
    x_weights[rank] = per_rank(a.mimo_x, rank);
    gates[rank] = gate * sigmoid(gate) * per_rank(a.mimo_o, rank);
  }
  const float skip = read(a.D, head) * x, norm = read(a.norm, head * HEADDIM + channel);

  float angles[PAIRS];
  ROLLED for (int task = uniform_warp_index(); task < 2 * RANK; task += WARPS) {
    const int rank = task / 2, bias_offset = (head * RANK + rank) * D_STATE;
    const Real* raw = token + (rank * GROUPS + head / (HEADS / GROUPS)) * D_STATE;
    const Rotation rotation(AngleSource{a.angle + job * ANGLES, token + ANGLE_OFFSET}, delta);
    FOR(p, PAIRS) angles[p] = rotation.angles[p];
    if (task % 2) {
      shared.queries[rank][lane_index()] =
          rotation.key(KeySource{raw + C_OFFSET, a.C_norm, a.C_bias + bias_offset});
    } else {
      FOR(i, OWN) shared.last_keys[rank][lane_index()][i] = read(cached_key(rank), column(i));
      shared.keys[rank][lane_index()] =
          rotation.key(KeySource{raw + B_OFFSET, a.B_norm, a.B_bias + bias_offset});
    }
  }
  // After this, nothing reads the cache.
  sync_block();

  FOR(rank, RANK) {
    const auto k = shared.keys[rank][lane_index()], last_k = shared.last_keys[rank][lane_index()];
    FOR(i, OWN) {
      if (warp_index() == rank % WARPS && exists(i))
        store_floats<1>(cached_key(rank) + column(i), &k[i]);
    }
    const float weight = delta * x_weights[rank];
    const float v = sigmoid(trap) * weight * x, last_v = sigmoid(-trap) * decay * weight * last_x;
    FOR(row, ROWS) {
      const float now = of_row(v, row), before = of_row(last_v, row);
      FOR(i, OWN) {
        float& entry = state[row][i / VECTOR_WIDTH][i % VECTOR_WIDTH];
        entry = (rank ? 1 : decay) * entry + before * last_k[i] + now * k[i];
      }
    }
  }
  FOR(row, ROWS) FOR(i, OWN / VECTOR_WIDTH) {
    if (first_row + row < HEADDIM && exists(i * VECTOR_WIDTH))
      store_once<STREAMS>(place(row, i), state[row][i]);
  }

  FOR(rank, RANK) {
    const auto q = shared.queries[rank][lane_index()];
    float parts[ROWS] = {};
    FOR(row, ROWS) FOR(i, OWN) {
      parts[row] += exists(i) ? state[row][i / VECTOR_WIDTH][i % VECTOR_WIDTH] * q[i] : 0;
    }
    const float out = sum_rows(parts) + skip * x_weights[rank];
    gates[rank] *= out;
    if (NORMALIZES) {
      const float square = sum_across<32>(own_row < HEADDIM ? out * out / 4 : 0);
      if (lane_index() == 0) shared.squares[rank][warp_index()] = square;
    }
  }
  if (NORMALIZES) sync_block();
  float y = 0;
  FOR(rank, RANK) {
    float square = 0;
    if (NORMALIZES) FOR(warp, WARPS) square += shared.squares[rank][warp];
    y += gates[rank] * norm * (NORMALIZES ? inverse_sqrt(square / HEADDIM + EPSILON) : 1);
  }
  if (own_row < HEADDIM && lane_index() % 4 == 0) {
    store_result(y);
    store_floats<1>(a.v + job * HEADDIM + channel, &x);
  }
  FOR(p, PAIRS) {
    const int pair = lane_index() * PAIRS + p;
    if (warp_index() == 0 && pair < ANGLES) store(a.angle + job * ANGLES + pair, angles[p]);
  }
}
