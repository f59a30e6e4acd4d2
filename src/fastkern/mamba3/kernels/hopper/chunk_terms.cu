// What a chunk needs besides the state. Some blocks normalise one group's B or C, and the others
// make the scalars and angles of eight heads. terms.py has the same terms.
#include "terms.cuh"

constexpr float EPSILON = 1e-5f, LOG2_E = 1.44269504088896f;
// A token's decay is cut to this, which leaves nothing of the state and keeps the sums precise.
constexpr float MAX_DECAY = 40;
constexpr int BLOCK_HEADS = 8, EACH = TOKENS / 16;

union Shared {
  // Padded against bank conflicts.
  Words<2> rows[64][33];
  PerToken deltas[BLOCK_HEADS];
};

template <class T>
INLINE void normalize(const Arguments& a, const BFloat* first, const T* weight, int left, int slot,
                      int group, Side side) {
  auto& rows = shared_memory<Shared>().rows;
  const bool turns = (IS_MIMO ? 4 * lane_index() % (D_STATE / 2) : 2 * lane_index()) < ANGLES;
  float weights[4];
  Packed<BFloat, 4> raw[16];
  FOR(k, 4) weights[k] = read(weight, 4 * lane_index() + k);
  FOR(i, 16) {
    const int token = OWN * slab() + i % OWN;
    const BFloat* row = first + i64(token) * WIDTH + (i / OWN * GROUPS + group) * D_STATE;
    raw[i] =
        token < left ? load_as<Packed<BFloat, 4>>(row + 4 * lane_index()) : Packed<BFloat, 4>{};
  }
  FOR(i, 16) {
    float four[4], square = 0;
    upcast<4, BFloat>(four, raw[i]);
    FOR(k, 4) square += four[k] * four[k];
    const float scale = inverse_sqrt(sum_across<32>(square) * (1.0f / D_STATE) + EPSILON);
    FOR(k, 4) four[k] *= scale * weights[k];
    FOR(k, 2) {
      const float low = four[2 * k], high = four[2 * k + 1];
      rows[4 * i + slab()][lane_index()][k] =
          turns ? pack(Half{}, low, high) : pack(BFloat{}, low, high);
    }
  }
  sync_block();
  Words<4>* lines = Normalized::place(a.normalized, slot, group, side);
  const int row = own_row(0);
  FOR(line, 8) {
    Words<4> words;
    FOR(k, 4) {
      const int i = line % 4 * 4 + k / 2 * 2;
      const int column = state_column(0, row) + state_column(line / 4, k % 2 * 8);
      const auto bits = [&](int i) -> u32 {
        return reinterpret_cast<u16*>(rows[4 * i + in_quad()])[column];
      };
      words[k] = bits(i) | bits(i + 1) << 16;
    }
    store(lines + 128 * line, words);
  }
}

// Sixteen lanes share a head.
INLINE void write_scalars(const Arguments& a, const BFloat* first, int left, int head, i64 job) {
  const int part = lane_index() % 16;
  float delta[EACH + 1], trap[EACH + 1], raw_rate[EACH + 1], decay[EACH], sum = 0;
  const float bias = read(a.dt_bias, head);
  FOR(i, EACH + 1) {
    const BFloat* token = first + i64(min(EACH * part + i, left - 1)) * WIDTH + head;
    delta[i] = read(token, DT_OFFSET), trap[i] = read(token, TRAP_OFFSET);
    raw_rate[i] = read(token, A_OFFSET);
  }
  FOR(i, EACH + 1) delta[i] = EACH * part + i < left ? softplus(delta[i] + bias) : 0;
  FOR(i, EACH) {
    const float raw = raw_rate[i];
    const float rate = SOFTPLUS ? softplus(raw) : raw < 0 ? inverse(1 - raw) : 1 + raw;
    const float own = delta[i] * (rate < a.A_floor ? a.A_floor : rate);
    decay[i] = sum += (own > MAX_DECAY ? MAX_DECAY : own) * LOG2_E;
  }
  float before = 0;
  FOR(level, 4) {
    const float other = shuffle_xor(sum, 1 << level);
    before += part >> level & 1 ? other : 0, sum += other;
  }
  // As the last token has it, to the bit.
  const float whole =
      float_from(shuffle_word(bits_of(before + decay[EACH - 1]), lane_index() | 15));
  Scalars* scalars = reinterpret_cast<Scalars*>(a.scalars) + job;
  const auto write = [&](float* place, auto value) {
    float run[EACH];
    FOR(i, EACH) run[i] = value(i);
    store_floats<EACH>(place, run);
  };
  const auto own = [&](int i) { return delta[i] * sigmoid(trap[i]); };
  const auto later = [&](int i) { return own(i) + delta[i + 1] * sigmoid(-trap[i + 1]); };
  const auto so_far = [&](int i) { return before + decay[i]; };
  const int token = EACH * part;
  write(scalars->own + token, own);
  write(scalars->later + token, later);
  write(scalars->decay + token, so_far);
  write(scalars->key_log.of(token), [&](int i) { return so_far(i) + log2f(later(i)); });
  write(scalars->factors[QUERIES].of(token), [&](int i) { return fast_exp2(-so_far(i)); });
  write(scalars->factors[KEYS].of(token),
        [&](int i) { return later(i) * fast_exp2(so_far(i) - whole); });
  write(scalars->delta.of(token), [&](int i) { return delta[i]; });
  FOR(i, EACH) *shared_memory<Shared>().deltas[head % BLOCK_HEADS].of(token + i) = delta[i];
}

// They count from the chunk's start, and `turns` gets their last.
INLINE void write_angles(const Arguments& a, const float (&rates)[OWN], const PerToken& deltas,
                         i64 job) {
  float delta[OWN];
  u32 angles[OWN], sum = 0, before = 0;
  deltas.read(delta);
  FOR(i, OWN) {
    const float turns = rates[i] * delta[i] * 0.5f;
    angles[i] = sum += i32(min(turns - rintf(turns), 0.49999997f) * 4294967296.0f);
  }
  FOR(level, 2) {
    const u32 other = shuffle_word_xor(sum, 1 << level);
    before += in_quad() >> level & 1 ? other : 0, sum += other;
  }
  Words<2>* first = Angles::place(a.angles, job);
  FOR(run, OWN / 4) {
    Words<2> words;
    FOR(k, 2) {
      const int i = 4 * run + 2 * k;
      words[k] = permute_bytes(before + angles[i], before + angles[i + 1], 0x7632);
    }
    store(first + 128 * run, words);
  }
  if (in_quad() == 0) store(a.turns + job * ANGLES + own_pair(), i32(sum));
}

KERNEL void chunk_terms(const Arguments a) {
  constexpr int ROLES = 2 * GROUPS + HEADS / BLOCK_HEADS;
  const int slot = block_index() / ROLES, role = block_index() % ROLES;
  wait_for_predecessor();
  release_successor();
  const Chunk chunk(a, slot);
  if (role == 0 && thread_index() == 0) store(a.is_used + slot, i32(chunk.left > 0));
  if (chunk.left <= 0) return;
  const BFloat* first = a.projected + chunk.first_token * WIDTH;
  if (role < GROUPS) return normalize(a, first + B_OFFSET, a.B_norm, chunk.left, slot, role, KEYS);
  if (role < 2 * GROUPS)
    return normalize(a, first + C_OFFSET, a.C_norm, chunk.left, slot, role - GROUPS, QUERIES);

  const int first_head = (role - 2 * GROUPS) * BLOCK_HEADS, own = thread_index() / 16;
  const i64 first_job = i64(slot) * HEADS + first_head;
  float rates[OWN];
  fetch_rates(rates, first, chunk.left);
  write_scalars(a, first, chunk.left, first_head + own, first_job + own);
  sync_block();
  ROLLED for (int i = 0; i < BLOCK_HEADS; i++)
    write_angles(a, rates, shared_memory<Shared>().deltas[i], first_job + i);
}
