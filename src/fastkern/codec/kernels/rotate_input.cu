// Prepares a product's input: each token rotated, scaled into fp16's range, and laid out as the
// tensor cores take it. A block works on one token, and each four of its warps take one slice.
#include "rotation.cuh"

constexpr int SLICES = WARPS / 4;

struct Shared {
  SliceRotation rotations[SLICES];
  u32 pairs[SLICES][FOR_WARPGROUPS ? SLICE / 2 : 1];
};

KERNEL void rotate_input(const Arguments a) {
  constexpr int BYTES = 4 * WORDS, BATCH = 8 / SLICES;
  auto& shared = shared_memory<Shared>();
  auto& rotations = shared.rotations;
  const u32 own = warp_index() / 4 % SLICES, parts = cdiv(int(a.padded_width), SLICES * SLICE);
  const u32 index = block_index() / parts, slice = block_index() % parts * SLICES + own;
  auto& rotation = rotations[own];
  // Any padding of the tokens repeats the last.
  const Real* row = a.x + locate(min<i64>(index, a.tokens - 1), a.sizes, a.x_strides);
  const Token<Real, DENSE> token{row, a.x_stride, a.signs, int(a.width)};

  if (const int column = slice * SLICE + thread_index() % 128 * 8; column < token.width)
    prefetch(a.signs + column), prefetch(row + column * a.x_stride);
  wait_for_predecessor();
  release_successor();
  // All slices of a token need one factor, so each block finds the whole token's peak.
  const auto scan = [&](int start, u32 peak) {
    constexpr int VECTOR_WIDTH = DENSE ? 8 : 1;
    float values[BATCH * VECTOR_WIDTH];
    FOR(i, BATCH) {
      const int column =
          min(start + (i * THREADS + thread_index()) * VECTOR_WIDTH, token.width - VECTOR_WIDTH);
      load_floats<VECTOR_WIDTH>(values + i * VECTOR_WIDTH, row + column * (DENSE ? 1 : a.x_stride));
    }
    return peak_of(values, peak);
  };
  constexpr int SCANNED = BATCH * THREADS * (DENSE ? 8 : 1);
  u32 peak = scan(0, 0);
  rotation.begin(token, slice, a.padded_width);
  ROLLED for (int start = SCANNED; start < token.width; start += SCANNED) peak = scan(start, peak);
  rotation.post_peak(peak);
  sync_block();
  peak = 0;
  FOR(i, SLICES) peak = max(peak, rotations[i].peak());

  const Normaliser<HALF_HEADROOM> normaliser(peak);
  if (slice == 0 && thread_index() == 0) store(a.factors + index, normaliser.inverse());
  const u32 steps = cdiv(int(a.padded_width), 32 * BYTES);
  if constexpr (FOR_WARPGROUPS) {
    u32* pairs = shared.pairs[own];
    rotation.finish(slice, a.padded_width, normaliser.factor(),
                    [&](u32 column, u32 pair) { pairs[column / 2] = pair; });
    sync_block();
    const u32 step = thread_index() / 64 % 2, pair = thread_index() % 64;
    Words<4> lanes;
    FOR(t, 4) lanes[t] = pairs[256 * step + 64 * t + pair];
    if (2 * slice + step < steps)
      store(warpgroup_place(a.rotated, a.tile_tokens, steps, index, 2 * slice + step, pair), lanes);
  } else {
    rotation.finish(slice, a.padded_width, normaliser.factor(), [&](u32 column, u32 pair) {
      // The order is [token / 8][step][a lane's index in the step][token % 8][lane % 4][8].
      const u32 vector = (slice * SLICE + column) / 8, step = vector / (4 * BYTES);
      const u32 place = ((index / 8 * steps + step) * BYTES + vector % BYTES) * 32 + index % 8 * 4 +
                        vector / BYTES % 4;
      if (step < steps) store_as(a.rotated + u64(place) * 8 + column % 8, pair);
    });
  }
}
