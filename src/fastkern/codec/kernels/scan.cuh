// Running sums over a warp's lanes.
#pragma once

// The sum of `value` over this lane and those below it.
INLINE int sum_up_to_lane(int value) {
  UNROLL for (int apart = 1; apart < 32; apart *= 2) {
    const int below = shuffle_word(value, (lane_index() - apart) & 31);
    if (lane_index() >= apart) value += below;
  }
  return value;
}
