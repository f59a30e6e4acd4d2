// The steps of a Walsh-Hadamard transform. A step pairs the elements that lie `distance` apart.
#pragma once

INLINE void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high;
  low = sum;
}

INLINE float butterfly_across_lanes(float value, int mask) {
  return (lane_index() & mask ? -1.0f : 1.0f) * value + shuffle_xor(value, mask);
}

// The steps among N registers. `pairs(i, apart)` says if values[i] and values[i + apart] take one.
template <int N, class Pairs>
INLINE void transform_registers(float (&values)[N], Pairs pairs) {
  FOR(bit, 6) FOR(i, N) {
    const int apart = 1 << bit;
    if (apart < N && !(i & apart) && pairs(i, apart)) butterfly(values[i], values[(i | apart) % N]);
  }
}
