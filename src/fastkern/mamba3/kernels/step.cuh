// A step's terms, of which a lane has some rotary pairs. terms.py has the same terms.
#pragma once

constexpr int OWN = 2 * PAIRS;
constexpr float EPSILON = 1e-5f;
constexpr double TAU = 6.283185307179586;

// An absent weight is all ones.
template <class T>
INLINE float read(const T* first, int index) { return to_float(load(first + index)); }
INLINE float read(const double* first, int index) { return load(first + index); }
INLINE float read(const void*, int) { return 1; }

INLINE float softplus(float x) { return max(x, 0.0f) + log1pf(expf(-fabsf(x))); }
INLINE float sigmoid(float x) { return inverse(1 + expf(-x)); }

INLINE float decay_of(float raw, float delta, float floor) {
  const float rate = SOFTPLUS ? softplus(raw) : raw < 0 ? inverse(1 - raw) : 1 + raw;
  return expf(-delta * (rate < floor ? floor : rate));
}

// A lane's values are in the order of their columns. Those past the end repeat column 0.
constexpr int member(int pair, int which) {
  return IS_MIMO ? which * PAIRS + pair : 2 * pair + which;
}
INLINE int pair_at(int i) { return lane_index() * PAIRS + (IS_MIMO ? i % PAIRS : i / 2); }
INLINE bool exists(int i) { return D_STATE == 64 * PAIRS || pair_at(i) < D_STATE / 2; }
INLINE int column(int i) {
  const int found = IS_MIMO ? i / PAIRS * (D_STATE / 2) + pair_at(i) : lane_index() * OWN + i;
  return exists(i) ? found : 0;
}

// These two load each number where it is used, which takes the fewest registers.
struct AngleSource {
  const float* angles;
  const Real* rates;

  INLINE static int at(int p) { return min(lane_index() * PAIRS + p, ANGLES - 1); }
  INLINE float angle(int p) const { return read(angles, at(p)); }
  INLINE float rate(int p) const { return read(rates, at(p)); }
};

template <class Norm, class Bias>
struct KeySource {
  const Real* raw;
  const Norm* norms;
  const Bias* biases;

  INLINE float value(int i) const { return exists(i) ? read(raw, column(i)) : 0; }
  INLINE float norm(int i) const { return read(norms, column(i)); }
  INLINE float bias(int i) const { return read(biases, column(i)); }
};
template <class Norm, class Bias>
KeySource(const Real*, Norm*, Bias*) -> KeySource<Norm, Bias>;

// The same, loaded at once, so that a kernel can start all its loads before it needs any.
struct RawAngles {
  float angles[PAIRS], rates[PAIRS];

  INLINE RawAngles(const AngleSource& source) {
    FOR(p, PAIRS) angles[p] = source.angle(p), rates[p] = source.rate(p);
  }
  INLINE float angle(int p) const { return angles[p]; }
  INLINE float rate(int p) const { return rates[p]; }
};

struct RawKey {
  float values[OWN], norms[OWN], biases[OWN];

  template <class Source>
  INLINE RawKey(const Source& source) {
    FOR(i, OWN) values[i] = source.value(i), norms[i] = source.norm(i), biases[i] = source.bias(i);
  }
  INLINE float value(int i) const { return values[i]; }
  INLINE float norm(int i) const { return norms[i]; }
  INLINE float bias(int i) const { return biases[i]; }
};

struct Rotation {
  float angles[PAIRS], cos[PAIRS], sin[PAIRS];

  template <class Source>
  INLINE Rotation(const Source& raw, float delta) {
    FOR(p, PAIRS) {
      const int pair = lane_index() * PAIRS + p;
      // In fp64, or each step would add the same rounding of 2π.
      double turns = raw.angle(p) * (1 / TAU) + tanhf(raw.rate(p)) * delta * 0.5f;
      turns = pair < ANGLES ? turns - rint(turns) : 0;
      angles[p] = (turns < 0 ? turns + 1 : turns) * TAU;
      cos[p] = fast_cos(float(turns * TAU)), sin[p] = fast_sin(float(turns * TAU));
    }
  }

  template <class Source>
  INLINE Vector<float, OWN> key(const Source& raw) const {
    Vector<float, OWN> values;
    float square = 0;
    FOR(i, OWN) values[i] = raw.value(i), square += values[i] * values[i];
    const float scale = inverse_sqrt(sum_across<32>(square) * (1.0f / D_STATE) + EPSILON);
    FOR(i, OWN) {
      const float value = values[i] * scale * raw.norm(i) + raw.bias(i);
      values[i] = exists(i) ? value : 0;
    }
    FOR(p, PAIRS) {
      const float first = values[member(p, 0)], second = values[member(p, 1)];
      values[member(p, 0)] = first * cos[p] - second * sin[p];
      values[member(p, 1)] = first * sin[p] + second * cos[p];
    }
    return values;
  }
};

// Slots are int32 or int64. Reading them by words lets both share the machine code.
INLINE i64 read_slot(const Arguments& a, i64 sequence) {
  const i32* words = static_cast<const i32*>(a.slots) + sequence * a.slot_stride;
  const i32 low = load(words), high = load(words + a.slot_words - 1);
  return a.slot_words == 1 ? low : i64(u64(u32(high)) << 32 | u32(low));
}

INLINE bool is_live(const Arguments& a, i64 slot) {
  return slot != a.padding_slot && u64(slot) < u64(a.pool_rows);
}
