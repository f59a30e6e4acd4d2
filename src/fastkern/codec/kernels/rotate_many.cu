// `rotate_input` for many tokens and `warpgroup_product`: half the instructions, but a longer chain.
// A block takes one token. A warp rotates MAX_BLOCK columns in registers, with one transposition.
#include "rotation.cuh"

constexpr int VALUES = MAX_BLOCK / 32;

struct Shared {
  // Padded so that the lanes' rows spread over the banks.
  alignas(16) float rows[WARPS][32][VALUES + 4];
  u32 peaks[WARPS];
};

// Lane l holds columns 16 l to 16 l + 15 of each 512.
INLINE void read(float (&values)[VALUES], const Token<Real, DENSE>& token, int start) {
  FOR(i, VALUES / 8) {
    auto& eight = reinterpret_cast<float(&)[8]>(values[8 * i]);
    token.read(eight, start + i / 2 * 512 + lane_index() * 16 + i % 2 * 8);
  }
}

// Afterwards lane l holds columns 2 (l % 8) and the next of each 16, in the (l / 8)-th 512.
template <bool WHOLE>
INLINE void rotate(float (&values)[VALUES], Shared& shared, int width, float factor) {
  transform_registers(values, [&](int i, int apart) {
    return WHOLE || apart < 16 || ((i | (2 * apart - 1)) + 1) * 32 <= width;
  });
  auto& rows = shared.rows[warp_index()];
  FOR(i, VALUES / 4) {
    const float* own = values + 4 * i;
    reinterpret_cast<Vector<float, 4>*>(rows[lane_index()])[i] = {own[0], own[1], own[2], own[3]};
  }
  sync_warp();
  FOR(i, 32) {
    const auto pair = reinterpret_cast<const Vector<float, 2>*>(rows[i])[lane_index()];
    FOR(j, 2) values[2 * i + j] = pair[j];
  }
  sync_warp();
  const int start = lane_index() / 8 * 512;
  transform_registers(values, [&](int i, int apart) {
    return apart > 1 && (WHOLE || start + ((i | (2 * apart - 1)) + 1) * 8 <= width);
  });
  FOR(i, VALUES)
    values[i] *= factor * inverse_root(WHOLE ? MAX_BLOCK : block_holding(start + i / 4 * 32, width));
}

KERNEL void rotate_many(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  const u32 index = block_index();
  const int padded_width = a.padded_width, steps = cdiv(padded_width, 512);
  const Real* row = a.x + locate(index, a.sizes, a.x_strides);
  const Token<Real, DENSE> token{row, a.x_stride, a.signs, int(a.width)};
  wait_for_predecessor();
  release_successor();

  // The columns that the peak is found in last are rotated first.
  float values[VALUES];
  u32 peak = 0;
  const int first = uniform_warp_index() * MAX_BLOCK;
  int start = first - WARPS * MAX_BLOCK;
  ROLLED do {
    read(values, token, start += WARPS * MAX_BLOCK);
    peak = peak_of(values, peak);
  } while (start + WARPS * MAX_BLOCK < padded_width);
  peak = max_in_warp(peak);
  if (lane_index() == 0) shared.peaks[warp_index()] = peak;
  sync_block();
  FOR(warp, WARPS) peak = max(peak, shared.peaks[warp]);
  const Normaliser<HALF_HEADROOM> normaliser(peak);
  if (thread_index() == 0) store(a.factors + index, normaliser.inverse());

  ROLLED while (start < padded_width) {
    const int width = padded_width - start, step = start / 512 + lane_index() / 8;
    if (width >= MAX_BLOCK) rotate<true>(values, shared, width, normaliser.factor());
    else rotate<false>(values, shared, width, normaliser.factor());
    if (step < steps) FOR(i, 8) {
      Words<4> lanes;
      FOR(t, 4) lanes[t] = pack(Half{}, values[16 * t + 2 * i], values[16 * t + 2 * i + 1]);
      const u32 pair = 8 * i + lane_index() % 8;
      store(warpgroup_place(a.rotated, a.tile_tokens, steps, index, step, pair), lanes);
    }
    if (start == first) break;
    read(values, token, start -= WARPS * MAX_BLOCK);
  }
}
