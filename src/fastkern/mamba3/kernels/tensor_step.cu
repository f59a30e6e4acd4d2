// step.cu on tensor cores, for bf16 heads of 64 channels and 128 columns. Without them, MIMO's
// arithmetic does not hide behind the state's way through memory.
//
// Warp w makes the key and query of rank w, and has 16 rows of the state. Lane 4g + t has rows g
// and g + 8, four of every 16 columns, and the terms of rank t.
#include "step.cuh"

static_assert(HEADDIM == 64 && D_STATE == 128 && RANK <= 4 && !NORMALIZES);
constexpr int RUNS = D_STATE / 16;

// By rank, as lanes read them, and padded against bank conflicts.
struct Shared {
  // This token's and the last one's in one word.
  Words<4> keys[RANK][33];
  // Rounded, and what that leaves.
  Words<2> queries[RANK][2][36];
};

INLINE int key_place(int column) {
  const int quad = column % 16 / 4 * 2 + column % 2;
  return 16 * quad + column / 16 * 2 + column % 4 / 2;
}

// Two numbers, each as the sum of two of bf16.
INLINE Words<2> split(float first, float second) {
  const u32 high = pack(BFloat{}, first, second);
  return {high,
          pack(BFloat{}, first - half_of<BFloat>(high, 0), second - half_of<BFloat>(high, 1))};
}

KERNEL void tensor_step(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  const i64 sequence = u32(block_index()) / HEADS;
  const int head = u32(block_index()) % HEADS, quad = lane_index() / 4, in_quad = lane_index() % 4;
  const int channel = 16 * warp_index() + quad;
  const auto store_result = [&](int half, float y) {
    if (in_quad == half)
      store_floats<1>(a.out + i64(block_index()) * HEADDIM + channel + 8 * half, &y);
  };

  // As in step.cu.
  const bool loads_early = STREAMS ? STREAMS_EARLY : a.follows_projection;
  if (!loads_early) wait_for_predecessor();
  const i64 slot = HAS_SLOTS ? read_slot(a, sequence) : sequence, job = slot * HEADS + head;
  if (HAS_SLOTS && !is_live(a, slot)) {
    if (loads_early) wait_for_predecessor();
    FOR(half, 2) store_result(half, 0);
    return;
  }
  auto* rows =
      reinterpret_cast<Vector<float, 4>*>(a.ssm + (job * HEADDIM + channel) * D_STATE) + in_quad;
  const auto place = [&](int half, int run) { return rows + 2 * D_STATE * half + 4 * run; };
  Vector<float, 4> state[2][RUNS];
  FOR(half, 2) FOR(run, RUNS) state[half][run] = load_once<STREAMS>(place(half, run));
  if (loads_early) wait_for_predecessor();
  release_successor();

  const Real* token = a.projected + sequence * a.token_stride;
  const int key_rank = min(warp_index(), RANK - 1), own_rank = min(in_quad, RANK - 1);
  const Real* raw = token + (key_rank * GROUPS + head / (HEADS / GROUPS)) * D_STATE;
  const int bias_offset = (head * RANK + key_rank) * D_STATE;
  BFloat* cached_key = a.k + ((slot * RANK + key_rank) * HEADS + head) * D_STATE;
  const RawAngles raw_angles(AngleSource{a.angle + job * ANGLES, token + ANGLE_OFFSET});
  const RawKey raw_key(KeySource{raw + B_OFFSET, a.B_norm, a.B_bias + bias_offset});
  const RawKey raw_query(KeySource{raw + C_OFFSET, a.C_norm, a.C_bias + bias_offset});
  float last_key[OWN], x[2], last_x[2], x_weights[2];
  const auto per_rank = [&](const auto* weight, int half) {
    return read(weight, (head * RANK + own_rank) * HEADDIM + channel + 8 * half);
  };
  FOR(i, OWN) last_key[i] = read(cached_key, column(i));
  FOR(half, 2) {
    x[half] = read(token + X_OFFSET, head * HEADDIM + channel + 8 * half);
    last_x[half] = read(a.v + job * HEADDIM, channel + 8 * half);
    x_weights[half] = per_rank(a.mimo_x, half);
  }
  const float raw_rate = read(token + A_OFFSET, head), trap = read(token + TRAP_OFFSET, head);
  const float delta = softplus(read(token + DT_OFFSET, head) + read(a.dt_bias, head));

  const Rotation rotation(raw_angles, delta);
  if (RANK == WARPS || uniform_warp_index() < RANK) {
    const auto key = rotation.key(raw_key), query = rotation.key(raw_query);
    FOR(i, OWN) {
      const u32 both = pack(BFloat{}, key[i], last_key[i]);
      const Words<2> parts = split(query[i], 0);
      store(cached_key + column(i), BFloat{u16(both)});
      reinterpret_cast<u32*>(shared.keys[key_rank])[key_place(column(i))] = both;
      FOR(part, 2) reinterpret_cast<u16*>(shared.queries[key_rank][part])[column(i)] = parts[part];
    }
  }
  float z[2], z_weights[2], out_weights[2];
  FOR(half, 2) {
    z[half] = read(token, head * HEADDIM + channel + 8 * half);
    z_weights[half] = per_rank(a.mimo_z, half), out_weights[half] = per_rank(a.mimo_o, half);
  }
  const float skip = read(a.D, head), decay = decay_of(raw_rate, delta, a.A_floor);
  Words<2> updates[2];
  FOR(half, 2) {
    const float weight = in_quad < RANK ? delta * x_weights[half] : 0;
    updates[half] =
        split(sigmoid(trap) * weight * x[half], sigmoid(-trap) * decay * weight * last_x[half]);
  }
  // After this, nothing reads the cache.
  sync_block();

  float out[4] = {};
  FOR(run, RUNS) {
    const Words<2> keys = reinterpret_cast<Words<2>*>(shared.keys[own_rank])[8 * quad + run];
    const Words<2> queries = shared.queries[min(quad / 2, RANK - 1)][quad % 2][4 * run + in_quad];
    FOR(i, 2) {
      // Tensor cores round their sums towards zero, which would add up over the steps.
      float sums[4] = {};
      FOR(part, 2) multiply(BFloat{}, sums, updates[0][part], updates[1][part], keys[i]);
      FOR(k, 4) {
        float& entry = state[k / 2][run][2 * i + k % 2];
        sums[k] = entry = decay * entry + sums[k];
      }
      const u32 upper = pack(BFloat{}, sums[0], sums[1]), lower = pack(BFloat{}, sums[2], sums[3]);
      multiply(BFloat{}, out, upper, lower, queries[i]);
    }
    FOR(half, 2) store_once<STREAMS>(place(half, run), state[half][run]);
  }

  FOR(half, 2) {
    const float gate = z[half] * z_weights[half];
    const float row = out[2 * half] + out[2 * half + 1] + skip * x_weights[half] * x[half];
    const float gated = row * gate * sigmoid(gate) * out_weights[half];
    store_result(half, sum_across<4>(in_quad < RANK ? gated : 0));
    if (in_quad == half) store_floats<1>(a.v + job * HEADDIM + channel + 8 * half, x + half);
  }
  FOR(p, PAIRS) {
    const int pair = lane_index() * PAIRS + p;
    if (warp_index() == 0 && pair < ANGLES)
      store(a.angle + job * ANGLES + pair, rotation.angles[p]);
  }
}
