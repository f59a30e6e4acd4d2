// A layer's rotation: signs, then a Hadamard transform of each block. reference.py defines it.
#pragma once
#include "butterflies.cuh"

constexpr int MAX_BLOCK = 2048, SLICE = 1024;
// A rotation can raise a peak below 2^HALF_HEADROOM 46 times, which fp16 then still holds.
constexpr int HALF_HEADROOM = 9;

// A tile of up to MAX_BLOCK columns has a block for each bit of its width, widest first.
INLINE int block_holding(int column, int width) {
  return column < width ? 0x80000000u >> leading_zeros(column ^ width) : 1;
}

INLINE float inverse_root(int power_of_two) {
  const int log = 31 - leading_zeros(power_of_two);
  return float_from(bits_of(log % 2 ? 0.70710678f : 1.0f) - (log / 2 << 23));
}

// A power of two that brings `peak` below 2^BITS, and its inverse.
template <int BITS>
struct Normaliser {
  u32 exponent;

  INLINE explicit Normaliser(u32 peak_bits)
      : exponent(min(max(peak_bits >> 23, u32(BITS)) + 1 - BITS, 253u)) {}
  INLINE float factor() const { return float_from((254 - exponent) << 23); }
  INLINE float inverse() const { return float_from(exponent << 23); }
};

// Non-negative floats compare as their bits do, with NaN on top.
template <int N>
INLINE u32 peak_of(const float (&values)[N], u32 peak = 0) {
  FOR(i, N) peak = max(peak, bits_of(values[i]) & 0x7FFFFFFFu);
  return peak;
}

// One token's columns. Its rows are DENSE if 16-byte loads can read them.
template <class Real, bool DENSE>
struct Token {
  const Real* first;
  i64 stride;
  const i8* signs;
  int width;

  // Eight columns with their signs applied, and zeros past the end. No branch parts the loads.
  INLINE void read(float (&values)[8], int column) const {
    Vector<i8, 8> flips;
    if constexpr (DENSE) {
      load_floats<8>(values, first + min(column, width - 8));
      flips = load_as<Vector<i8, 8>>(signs + min(column, width - 8));
    } else {
      FOR(j, 8) {
        const int inside = min(column + j, width - 1);
        values[j] = to_float(load(first + inside * stride)), flips[j] = load(signs + inside);
      }
    }
    FOR(j, 8) {
      const u32 bits = bits_of(values[j]) ^ (flips[j] & 0x80000000u);
      values[j] = float_from(column + (DENSE ? 0 : j) < width ? bits : 0);
    }
  }
};

// Where `warpgroup_product` takes the `pair`-th two columns of each quarter of a step of 512.
// The order is [tile][step][pair / 8][token][pair % 8, swizzled][quarter].
INLINE Words<4>* warpgroup_place(Half* rotated, u32 tile_tokens, u32 steps, u32 token, u32 step,
                                 u32 pair) {
  const u32 chunk = (token / tile_tokens * steps + step) * 8 + pair / 8;
  const u32 line = chunk * tile_tokens + token % tile_tokens;
  return reinterpret_cast<Words<4>*>(rotated) + (line * 8 + (pair ^ token) % 8);
}

// Four warps rotate one slice of a token in two steps, with a barrier between.
struct SliceRotation {
  static constexpr int THREADS = SLICE / 8;
  alignas(16) float quarters[4][SLICE / 4];
  alignas(16) u32 peaks[4];

  INLINE static int tile_width(int slice, int padded_width) {
    return min(padded_width - slice / 2 * MAX_BLOCK, MAX_BLOCK);
  }

  // The steps within each quarter, and the one between two slices. Returns its thread's peak.
  template <class Token>
  INLINE u32 begin(const Token& token, int slice, int padded_width) {
    const int thread = thread_index() % THREADS, width = tile_width(slice, padded_width);
    float values[8], others[8];
    token.read(values, slice * SLICE + thread * 8);
    token.read(others, (slice ^ 1) * SLICE + thread * 8);
    if (width == MAX_BLOCK) FOR(j, 8) values[j] = (slice % 2 ? -1 : 1) * values[j] + others[j];
    const int block = block_holding(slice % 2 * SLICE + thread * 8, width);
    transform_registers(values, [](int, int) { return true; });
    FOR(bit, 5) FOR(j, 8) {
      const float paired = butterfly_across_lanes(values[j], 1 << bit);
      if (8 << bit < block || bit < 2) values[j] = paired;
    }
    Vector<float, 4> vectors[2];
    FOR(j, 8) vectors[j / 4][j % 4] = values[j] *= inverse_root(block);
    FOR(i, 2) reinterpret_cast<Vector<float, 4>*>(quarters)[2 * thread + i] = vectors[i];
    return peak_of(values);
  }

  INLINE void post_peak(u32 peak) {
    peak = max_in_warp(peak);
    if (lane_index() == 0) peaks[warp_index() % 4] = peak;
  }
  INLINE u32 peak() const { return max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])); }

  // Calls `write(column, word)` with pairs of fp16 results, times `factor`.
  template <class Write>
  INLINE void finish(int slice, int padded_width, float factor, Write write) const {
    const int thread = thread_index() % THREADS;
    const int left = tile_width(slice, padded_width) - slice % 2 * SLICE;
    float values[8];
    FOR(i, 8) values[i] = quarters[i / 2][2 * thread + i % 2] * factor;
    transform_registers(values, [&](int i, int apart) {
      return apart > 1 && ((i | (2 * apart - 1)) + 1) * (SLICE / 8) <= left;
    });
    FOR(q, 4) write(q * (SLICE / 4) + 2 * thread, pack(Half{}, values[2 * q], values[2 * q + 1]));
  }
};
