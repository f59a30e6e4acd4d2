// `causal_conv3d_ndhwc`. A block takes LINES x COLUMNS pixels of one frame, and OUTPUTS channels.
//
// It holds a slab of those pixels and their border in shared memory. A product reads 8 x 8 pixels
// straight from there, so the nine taps are only nine starting addresses, and each pixel is fetched
// once where an implicit matrix product fetches it nine times. The weights stream through a ring.
#include <warpgroup.cuh>

#include "convolution.cuh"

constexpr int SQUARES = LINES * COLUMNS / 64 / (WARPS / 4);
constexpr int PITCH = COLUMNS + 2;
static_assert(PITCH * SLAB_CHUNKS <= THREADS && STAGES >= 3);

struct Slab {
  Chunk chunks[LINES + 2][PITCH][SLAB_CHUNKS];
};
struct Shared {
  Slab slabs[2];
  StepWeights ring[STAGES];
  Arrival arrivals[STAGES];
};
using Sums = float[SQUARES][OUTPUTS / 2];

struct Tile { int output_tile, frame, left, top, item; };

// Blocks that read the same pixels are neighbours, and so find them in L2.
INLINE Tile tile_of_block(const Arguments& a) {
  u32 rest = block_index();
  const auto take = [&](u32 count) {
    const int index = rest % count;
    rest /= count;
    return index;
  };
  return {take(a.output_tiles), take(a.frames), COLUMNS * take(cdiv(u32(a.width), COLUMNS)),
          LINES * take(cdiv(u32(a.height), LINES)), int(rest)};
}

// The tile's squares of 8 x 8 pixels, in reading order. Each four warps take SQUARES of them.
constexpr int top_of(u32 square) { return square / (COLUMNS / 8) * 8; }
constexpr int left_of(u32 square) { return square % (COLUMNS / 8) * 8; }
INLINE int first_square() { return WARPS > 4 ? uniform_warp_index() / 4 * SQUARES : 0; }

// A lane has a part of two pixels in each square, one below the other.
struct Pixel {
  int line, column;
  bool exists;
  INLINE Pixel(const Arguments& a, Tile tile, int square, int lower)
      : line(tile.top + top_of(first_square() + square) + warp_index() % 4 * 2 + lower),
        column(tile.left + left_of(first_square() + square) + lane_index() / 4),
        exists(line < int(a.height) && column < int(a.width)) {}
};
INLINE int first_output(Tile tile) { return tile.output_tile * OUTPUTS + lane_index() % 4 * RUN; }
INLINE float& sum_at(Sums& sums, int square, int lower, int run, int i) {
  return sums[square][2 * RUN * run + i / 2 * 4 + 2 * lower + i % 2];
}
constexpr int RUNS = OUTPUTS / 4 / RUN;

INLINE void load_parameters(float* values, const float* from) {
  FOR(i, RUN / 4) load_floats<4>(values + 4 * i, from + 4 * i);
}

// The sums start from the bias and the residual, whose loads thus overlap the first copies.
INLINE void begin_sums(const Arguments& a, Tile tile, Sums& sums) {
  const auto& strides = a.residual_strides;
  const Real* frame = a.residual + tile.item * strides[0] + tile.frame * strides[1];
  Packed<Real, RUN> residuals[SQUARES][2][RUNS] = {};
  FOR(square, SQUARES) FOR(lower, 2) {
    const Pixel pixel(a, tile, square, lower);
    const Real* from = frame + pixel.line * strides[2] + pixel.column * strides[3];
    FOR(run, RUNS) {
      const int output = first_output(tile) + 4 * RUN * run;
      auto& words = residuals[square][lower][run];
      FOR(i, IS_WIDE ? 1 : RUN) {
        if (!a.has_residual || !pixel.exists || output + i >= int(a.outputs)) continue;
        if constexpr (IS_WIDE) words = load_as<Packed<Real, RUN>>(from + output);
        else words[i / 2] |= u32(load(from + (output + i) * strides[4]).bits) << i % 2 * 16;
      }
    }
  }
  FOR(run, RUNS) {
    float biases[RUN], values[RUN];
    load_parameters(biases, a.biases + first_output(tile) + 4 * RUN * run);
    FOR(square, SQUARES) FOR(lower, 2) {
      upcast<RUN, Real>(values, residuals[square][lower][run]);
      FOR(i, RUN) sum_at(sums, square, lower, run, i) = biases[i] + values[i];
    }
  }
}

INLINE void store_run(const Arguments& a, Real* pixel, int output, const float* values) {
  constexpr int WIDTH = IS_WIDE ? RUN : 1;
  FOR(i, RUN / WIDTH)
    if (output + i < int(a.outputs)) store_floats<WIDTH>(pixel + output + i, values + i);
}

INLINE void finish(const Arguments& a, Tile tile, Sums& sums) {
  constexpr float LOG2_E = 1.4426950408889634f, MIN_SQUARES = 1e-24f;
  const i64 first_line = (tile.item * a.frames + tile.frame) * a.height;
  FOR(square, SQUARES) FOR(lower, 2) {
    const Pixel pixel(a, tile, square, lower);
    const i64 start = ((first_line + pixel.line) * a.width + pixel.column) * a.outputs;
    float scale = 1;
    if (a.has_norm) {
      float squares[2] = {};
      FOR(run, RUNS) FOR(i, RUN) {
        const float sum = sum_at(sums, square, lower, run, i);
        squares[i % 2] += sum * sum;
      }
      const float total = sum_across<4>(squares[0] + squares[1]);
      // Unlike `fmaxf`, this keeps NaN.
      scale = inverse_sqrt(total < MIN_SQUARES ? MIN_SQUARES : total);
    }
    if (!pixel.exists) continue;
    FOR(run, RUNS) {
      const int output = first_output(tile) + 4 * RUN * run;
      float values[RUN], scales[RUN];
      load_parameters(scales, a.scales + output);
      FOR(i, RUN) values[i] = sum_at(sums, square, lower, run, i);
      if (a.keeps_sum) store_run(a, a.sum + start, output, values);
      FOR(i, RUN) {
        const float y = values[i] * scale * scales[i];
        values[i] = a.has_silu ? y * fast_reciprocal(1 + fast_exp2(y * -LOG2_E)) : y;
      }
      store_run(a, a.out + start, output, values);
    }
  }
}

// A thread moves one chunk of one column, line by line.
struct Strip {
  int chunk, place, column, channel;
  bool exists;
  INLINE Strip(const Arguments& a, Tile tile, int slab)
      : chunk(u32(thread_index()) % SLAB_CHUNKS),
        place(u32(thread_index()) / SLAB_CHUNKS),
        column(tile.left - 1 + place),
        channel((slab * SLAB_CHUNKS + chunk) * CHUNK),
        exists(u32(column) < u32(a.width) && channel < int(a.channels)) {}
};

// `frame` counts from the first of x, so those of the cache are negative.
INLINE void fetch_slab(const Arguments& a, Tile tile, int frame, int slab, Slab& to) {
  const Strip strip(a, tile, slab);
  if (strip.place >= PITCH || strip.chunk >= 2 * int(a.halves)) return;
  const auto stride = [&](int i) { return frame < 0 ? a.cache_strides[i] : a.x_strides[i]; };
  const Real* from = (frame < 0 ? a.cache + a.cached * stride(1) : a.x) + tile.item * stride(0) +
                     frame * stride(1) + (tile.top - 1) * stride(2) + strip.column * stride(3) +
                     strip.channel;
  FOR(line, LINES + 2) {
    const bool exists = strip.exists && u32(tile.top - 1 + line) < u32(a.height);
    start_copy_or_clear(swizzled(&to.chunks[line][strip.place][strip.chunk]),
                        reinterpret_cast<const Chunk*>(from), exists);
    from += stride(2);
  }
}

// The next cache is written from the slabs, which saves reading it again.
INLINE void keep_slab(const Arguments& a, Tile tile, int frame, int slab, Slab& from) {
  const int kept_frame = frame - int(a.frames - a.kept);
  if (kept_frame < 0 || tile.output_tile || max(frame, 0) != tile.frame) return;
  const Strip strip(a, tile, slab);
  if (!strip.exists || strip.place == 0 || strip.place > COLUMNS) return;
  const i64 first_line = (tile.item * a.kept + kept_frame) * a.height + tile.top;
  Real* to = a.next_cache + (first_line * a.width + strip.column) * a.channels + strip.channel;
  const int lines = min(LINES, int(a.height) - tile.top);
  ROLLED for (int line = 0; line < lines; line++, to += a.width * a.channels)
    store_as(to, *swizzled(&from.chunks[line + 1][strip.place][strip.chunk]));
}

// One line of taps, for one half of a slab.
INLINE void start_step(Sums& sums, const Slab& slab, const StepWeights& weights, int half,
                       int line) {
  const Chunk* corner = slab.chunks[top_of(first_square())][left_of(first_square())];
  const u64 pixels = describe_swizzled(corner + 2 * half, sizeof slab.chunks[0]);
  const u64 taps = describe_blocks(&weights, sizeof weights.chunks[0][0], 8 * sizeof(Chunk));
  begin_products();
  FOR(tap, 3) FOR(square, SQUARES) {
    const int pixel = (top_of(square) + line) * PITCH + left_of(square) + tap;
    start_product(Real{}, sums[square], pixels + pixel * SLAB_CHUNKS, taps + tap * 2 * OUTPUTS);
  }
  commit_products();
}

INLINE void wait_for_slab() {
  commit_copies();
  wait_for_copies<0>();
  publish_to_products();
}

KERNEL void causal_conv(const Arguments a) {
  Shared& shared = shared_memory<Shared>();
  const Tile tile = tile_of_block(a);
  // Taps that would meet only zeros are left out.
  const int taps = min(int(a.taps), tile.frame + int(a.cached) + 1);
  const int slabs = a.slabs, halves = a.halves, steps_per_tap = slabs * halves * 3;
  const StepWeights* weights = reinterpret_cast<const StepWeights*>(a.packed) +
                               ((tile.output_tile + 1) * a.taps - taps) * steps_per_tap;
  int unfetched = taps * steps_per_tap;
  const auto fetch_weights = [&](int stage) {
    if (unfetched-- > 0) shared.arrivals[stage].start_copy(&shared.ring[stage], weights);
    weights++;
  };
  FOR(stage, STAGES) shared.arrivals[stage].open();
  publish_to_products();
  wait_for_predecessor();
  release_successor();
  int frame = tile.frame - taps + 1, slab = 0, buffer = 0, stage = 0, parity = 0;
  fetch_slab(a, tile, frame, slab, shared.slabs[buffer]);
  FOR(i, STAGES - 1) fetch_weights(i);
  Sums sums;
  begin_sums(a, tile, sums);
  wait_for_slab();
  sync_block();

  FOR(square, SQUARES) FOR(i, OUTPUTS / 2) pin(sums[square][i]);
  ROLLED for (; frame <= tile.frame; buffer ^= 1) {
    ROLLED for (int half = 0; half < halves; half++) FOR(line, 3) {
      shared.arrivals[stage].wait(parity);
      start_step(sums, shared.slabs[buffer], shared.ring[stage], half, line);
      // Past the barrier, the previous step's memory is free. This one keeps the tensor cores busy.
      wait_for_products<1>();
      if (line == 2 && half == halves - 1) wait_for_slab();
      sync_block();
      fetch_weights((stage ? stage : STAGES) - 1);
      if (++stage == STAGES) stage = 0, parity ^= 1;
      if (line == 0 && half == 0) {
        const int held_frame = frame, held_slab = slab;
        if (++slab == slabs) slab = 0, frame++;
        if (frame <= tile.frame) fetch_slab(a, tile, frame, slab, shared.slabs[buffer ^ 1]);
        keep_slab(a, tile, held_frame, held_slab, shared.slabs[buffer]);
      }
    }
  }
  wait_for_products<0>();
  FOR(square, SQUARES) FOR(i, OUTPUTS / 2) pin(sums[square][i]);
  finish(a, tile, sums);
}
