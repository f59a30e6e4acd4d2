// A chunk's scalars, angles, queries, keys, values and gates, as its threads hold them.
#pragma once
#include "tiles.cuh"

static_assert(HEADDIM == 64 && D_STATE == 128 && ANGLES == 32);
constexpr int INNER = HEADS * HEADDIM, WIDTH = ANGLE_OFFSET + ANGLES;
constexpr float PI = 3.14159265358979f;

// An absent weight is all ones.
template <class T>
INLINE float read(const T* first, i64 index) { return to_float(load(first + index)); }
INLINE float read(const double* first, i64 index) { return load(first + index); }
INLINE float read(const void*, i64) { return 1; }

INLINE float softplus(float x) { return max(x, 0.0f) + log1pf(expf(-fabsf(x))); }
INLINE float sigmoid(float x) { return inverse(1 + expf(-x)); }
INLINE float fast_sigmoid(float x) { return 0.5f * fast_tanh(0.5f * x) + 0.5f; }
INLINE float silu(float x) { return 0.5f * x * fast_tanh(0.5f * x) + 0.5f * x; }

// The two tiles of a query or key hold the pairs that turn and the others. This is the layer's
// index for a row of one: 8 first members, then their 8 second members, and so on.
INLINE int state_column(int tile, u32 row) {
  const int pair = 32 * tile + row / 16 * 8 + row % 8, member = row / 8 % 2;
  return IS_MIMO ? member * (D_STATE / 2) + pair : 2 * pair + member;
}
INLINE int own_pair() { return u32(member_index()) / 4; }
INLINE int group_of(int head) { return head / (HEADS / GROUPS); }

enum Side { QUERIES, KEYS };

// One for each token, in the order in which threads read them without bank conflicts.
struct PerToken {
  Vector<float, 4> runs[OWN / 4][4];

  INLINE float* of(int token) { return &runs[token % OWN / 4][token / OWN][token % 4]; }
  INLINE void read(float (&values)[OWN]) const {
    FOR(run, OWN / 4) {
      const Vector<float, 4> four = runs[run][in_quad()];
      FOR(i, 4) values[4 * run + i] = four[i];
    }
  }
  INLINE void scale(Sums& sums) const {
    float factors[OWN];
    read(factors);
    FOR(half, 2) FOR(i, 16) sums(half, i) *= factors[i % OWN];
  }
};

// Logarithms are to base 2. The first two rows are those of coefficients.py.
struct Scalars {
  // The weight of a token's update for itself and for later tokens.
  float own[TOKENS], later[TOKENS];
  // The decay from the chunk's start, as a negated logarithm.
  float decay[TOKENS];
  // That plus the logarithm of `later`.
  PerToken key_log;
  // Of queries, their decay from the chunk's start. Of keys, their weight at its end.
  PerToken factors[2];
  PerToken delta;

  INLINE float whole_decay() { return *factors[QUERIES].of(TOKENS - 1); }
  INLINE void start_copy_from(const float* all, i64 job) {
    const auto* from =
        reinterpret_cast<const Words<4>*>(reinterpret_cast<const Scalars*>(all) + job);
    const int own = member_index();
    if (own < sizeof(Scalars) / 16) start_copy(reinterpret_cast<Words<4>*>(this) + own, from + own);
  }
};
static_assert(sizeof(Scalars) == 4 * SCALARS * TOKENS);

// Of a matrix with a row for each query and a column for each key: where both are one token's.
// A quad's entries all lie in one of its lanes.
struct Diagonal {
  Vector<float, RANK> halves[2];

  INLINE static int token(int half) {
    return quad() / 2 * OWN + (4 * slab() + 2 * half + quad() % 2) % OWN;
  }
  INLINE static int rank() { return 4 * slab() / OWN; }
  INLINE static bool is_own() { return in_quad() == quad() / 2; }

  INLINE Diagonal(Sums& sums) {
    FOR(half, 2) FOR(rank, RANK) FOR(run, OWN / 4) {
      const int i = rank * OWN + 4 * run + 2 * half;
      const float entry = quad() % 2 ? sums(half, i + 1) : sums(half, i);
      halves[half][rank] = run == 0 || run == slab() % (OWN / 4) ? entry : halves[half][rank];
    }
  }
};

// Writes such a matrix, times each key's weight for each query. Returns its diagonal as written.
INLINE Diagonal write_masked(Tile& tile, Sums& sums, const Scalars& scalars) {
  Diagonal diagonal(sums);
  float key_logs[OWN];
  scalars.key_log.read(key_logs);
  FOR(half, 2) {
    const int token = Diagonal::token(half);
    // As bits, which become several predicates at a time.
    const u32 is_earlier = (1 << min(max(token - own_token(0), 0), OWN)) - 1;
    const float decay = scalars.decay[token];
    FOR(i, OWN) {
      const float weight = is_earlier >> i & 1 ? fast_exp2(key_logs[i] - decay) : 0;
      FOR(rank, RANK) sums(half, rank * OWN + i) *= weight;
    }
  }
  tile.write(rounded(sums));
  sync_warp();
  FOR(half, 2) FOR(rank, RANK) {
    const int token = Diagonal::token(half), i = rank * OWN + token % OWN;
    const BFloat entry{u16(pack(BFloat{}, diagonal.halves[half][rank] * scalars.own[token], 0))};
    if (Diagonal::is_own())
      tile.at(16 * slab() + 8 * half + quad(), i / 2 * 8 + 2 * in_quad() + i % 2) = entry;
    diagonal.halves[half][rank] = to_float(entry);
  }
  return diagonal;
}

// Of a thread's turning pair: the chunk's first in 2^-32 turns, and from there in 2^-16.
struct Angles {
  Words<2> runs[OWN / 4];
  u32 start;

  // Of the first run. They lie 128 apart.
  INLINE static Words<2>* place(i32* all, i64 job) {
    return reinterpret_cast<Words<2>*>(all) + job * (OWN / 4 * 128) + member_index();
  }
  INLINE void fetch(i32* all, const i32* starts, i64 job) {
    const Words<2>* first = place(all, job);
    FOR(run, OWN / 4) runs[run] = load(first + 128 * run);
    start = load(starts + job * ANGLES + own_pair());
  }
};

// Of a thread's turning pair. Padding repeats the last token's.
INLINE void fetch_rates(float (&rates)[OWN], const BFloat* first, int left) {
  first += ANGLE_OFFSET + own_pair();
  FOR(i, OWN) rates[i] = read(first, i64(min(own_token(i), left - 1)) * WIDTH);
  FOR(i, OWN) rates[i] = tanhf(rates[i]);
}

struct Rotation {
  float cos[OWN], sin[OWN];

  INLINE Rotation(const Angles& angles) {
    FOR(i, OWN) {
      // An odd token's angle keeps its neighbour's bits, which are below its precision.
      const u32 word = angles.runs[i / 4][i / 2 % 2], angle = (i % 2 ? word : word << 16);
      const float radians = i32(angle + angles.start) * (PI / 2147483648.0f);
      cos[i] = fast_cos(radians), sin[i] = fast_sin(radians);
    }
  }
};

// A group's normalised B or C. fp16 holds any row of RMS 1, and adds little to the later rounding.
// In bf16, the pairs that do not turn need only a packed addition.
struct Normalized {
  Rounded<16, Half> turning;
  Operand plain;

  // Of the first of eight lines. They lie 128 apart.
  INLINE static Words<4>* place(Half* all, int slot, int group, Side side) {
    const i64 index = (i64(slot) * GROUPS + group) * 2 + side;
    return reinterpret_cast<Words<4>*>(all) + index * (8 * 128) + member_index();
  }
  INLINE void set_line(int i, Words<4> line) {
    if (i < 4) turning.set_step(i, line);
    else plain.set_step(i - 4, line);
  }
  INLINE void fetch(Half* all, int slot, int group, Side side) {
    const Words<4>* first = place(all, slot, group, side);
    FOR(i, 8) set_line(i, load(first + 128 * i));
  }
};

// The same in shared memory, where each thread has lines of its own.
struct NormalizedLines {
  Words<4> lines[8 * 128];

  INLINE void start_copy_from(Half* all, int slot, int group, Side side) {
    const Words<4>* from = Normalized::place(all, slot, group, side);
    Words<4>* to = lines + member_index();
    FOR(i, 8) start_copy(to + 128 * i, from + 128 * i);
  }
  INLINE Normalized read() const {
    Normalized normalized;
    const Words<4>* own = lines + member_index();
    FOR(i, 8) normalized.set_line(i, own[128 * i]);
    return normalized;
  }
};

// For a thread's rows, by rank.
struct Weights {
  float items[2][RANK];

  // Of the values, the gate or the output.
  template <class T>
  INLINE void fetch(const T* weight, int head) {
    const i64 first = head * RANK * HEADDIM + own_row(0);
    FOR(half, 2) FOR(rank, RANK)
      items[half][rank] = read(weight, first + (rank * HEADDIM + 8 * half));
  }
  INLINE float operator()(int half, int i) const { return items[half][i / OWN]; }
};

struct Biases {
  Weights tiles[2];

  template <class T>
  INLINE void fetch(const T* bias, int head) {
    bias += head * RANK * D_STATE + state_column(0, own_row(0));
    FOR(tile, 2) FOR(half, 2) FOR(rank, RANK)
      tiles[tile].items[half][rank] = read(bias, rank * D_STATE + state_column(tile, 8 * half));
  }
};

// Makes keys from B, or queries from C.
INLINE void write_keys(Tile (&tiles)[2], const Normalized& normalized, const Biases& biases,
                       const Rotation& rotation) {
  Operand plain;
  FOR(k, 16) {
    const float bias = biases.tiles[1](k % 2, k / 2 * 2);
    plain.words[k] = add_bfloats(normalized.plain.words[k], pack(BFloat{}, bias, bias));
  }
  tiles[1].write(plain);
  Sums keys;
  FOR(i, 16) {
    const float first = normalized.turning(0, i) + biases.tiles[0](0, i);
    const float second = normalized.turning(1, i) + biases.tiles[0](1, i);
    const float cos = rotation.cos[i % OWN], sin = rotation.sin[i % OWN];
    keys(0, i) = first * cos - second * sin, keys(1, i) = first * sin + second * cos;
  }
  tiles[0].write(rounded(keys));
}

INLINE Sums values(const Rounded<OWN>& x, const Weights& weights) {
  Sums v;
  FOR(half, 2) FOR(i, 16) v(half, i) = x(half, i % OWN) * weights(half, i);
  return v;
}
INLINE Operand rounded_values(const Rounded<OWN>& x, const Weights& weights) {
  if (IS_MIMO) return rounded(values(x, weights));
  Operand v;
  FOR(i, 16) v.words[i] = x.words[i % OWN];
  return v;
}

// The gradient of the scanned rows.
INLINE Sums gated(const Rounded<OWN>& d_y, const Rounded<OWN>& z, const Weights& z_weights,
                  const Weights& out_weights) {
  Sums d_out;
  FOR(half, 2) FOR(i, 16) {
    const float gate = silu(z(half, i % OWN) * z_weights(half, i));
    d_out(half, i) = d_y(half, i % OWN) * out_weights(half, i) * gate;
  }
  return d_out;
}
