// The Walsh-Hadamard transform of rows of WIDTH. A block takes a tile of the flattened rows.
//
// With PARTS > 1, several blocks share a row: each reads all of it, does the widest steps while
// it loads, and finishes only its own part.
#include "butterflies.cuh"

constexpr int SPAN = WIDTH / PARTS, VALUES = VECTORS * RUN, PER_WARP = 32 * VALUES;
constexpr int TILE = WARPS * PER_WARP, SEGMENTS = max(SPAN / PER_WARP, 1);

// The tensor cores widen 16-bit input and take its steps 1, 8 and 16, which spares two shuffles.
constexpr bool USES_CORES = !TURNS && RUN == 8 && SPAN >= 32;

INLINE bool is_left(int distance) {
  return distance < SPAN && !(USES_CORES && distance & (1 | 8 | 16));
}

// Elements count from `start`, which is a multiple of a power of two above them.
INLINE bool exists(const Arguments& a, u64 start, u32 element) {
  return TILE <= WIDTH || int(element) < int(min<i64>(a.rows * WIDTH - start, TILE));
}

template <class Strides>
INLINE Real* address(const Arguments& a, Real* first, const Strides& strides, i64 step, u64 start,
                     u32 element) {
  if constexpr (CONTIGUOUS) return first + start + element;
  // Split so that the compiler sees which elements share a row.
  const int column = start % WIDTH + element % WIDTH;
  return first + locate(start / WIDTH + element / WIDTH, a.sizes, strides) +
         column * (RUN > 1 ? 1 : step);
}

// Adds `sign` times a run of the input to `values`.
template <class T, class Run>
INLINE void accumulate(T, float* values, Run run, float sign, bool is_first) {
  if constexpr (USES_CORES) {
    const int column = lane_index() / 4, row = lane_index() % 4 * 2;
    const float even = count_ones(row & column) % 2 ? -sign : sign;
    const u32 hadamard = pack(T{}, even, column % 2 ? -even : even);
    FOR(i, 2) multiply(T{}, values + 4 * i, run[2 * i], run[2 * i + 1], hadamard);
  } else {
    float wide[RUN];
    upcast<RUN, T>(wide, run);
    FOR(j, RUN) values[j] = is_first ? wide[j] : values[j] + sign * wide[j];
  }
}

template <int N>
INLINE void store_scaled(const Arguments& a, u64 warp_start, u32 element, float* values) {
  if (!exists(a, warp_start, element)) return;
  FOR(j, N) values[j] *= a.scale;
  store_floats<N>(address(a, a.out, a.out_strides, a.out_step, warp_start, element), values);
}

// A warp's element (vector * 32 + lane) * RUN + j starts in that lane's values[vector * RUN + j].
INLINE int element_of(int vector) { return (vector * 32 + lane_index()) * RUN; }

// The tile in shared memory. Padding spreads a column over the banks. A lane's eight floats take
// two accesses, and swapping them in every other row of banks spreads those.
struct Tile {
  alignas(16) float padded[TILE / 32 * 33];

  INLINE float& at(int warp, u32 element) {
    const u32 swapped = RUN == 8 ? element ^ (element >> 3 & 4) : element;
    return padded[warp * (33 * VALUES) + swapped + element / (32 * RUN) * RUN];
  }

  template <int N, bool PUT>
  INLINE void exchange(int warp, int element, float* values) {
    constexpr int PIECE = min(N, 4);
    FOR(i, N / PIECE) {
      auto& place = reinterpret_cast<Vector<float, PIECE>&>(at(warp, element + i * PIECE));
      Vector<float, PIECE> piece;
      if constexpr (PUT) {
        FOR(j, PIECE) piece[j] = values[i * PIECE + j];
        place = piece;
      } else {
        piece = place;
        FOR(j, PIECE) values[i * PIECE + j] = piece[j];
      }
    }
  }

  // The steps between lanes. Turning the warp's values over costs less than shuffling them.
  INLINE void transform_lanes() {
    sync_warp();
    FOR(turn, VALUES / 32) {
      const u32 index = turn * 32 + lane_index(), j = index % RUN;
      float* row = &at(warp_index(), index / RUN * 32 * RUN);
      const auto place = [&](int lane) -> float& {
        return row[lane * RUN + (RUN == 8 ? j ^ (lane & 4) : j)];
      };
      float column[32];
      FOR(lane, 32) column[lane] = place(lane);
      transform_registers(column, [](int, int apart) { return is_left(apart * RUN); });
      FOR(lane, 32) place(lane) = column[lane];
    }
  }

  // The steps between warps. Each warp takes its share of every segment of its span.
  INLINE void finish(const Arguments& a, i64 tile_start) {
    constexpr int SHARE = VALUES / SEGMENTS, N = min(RUN, SHARE);
    SEGMENTS > 1 ? sync_block() : sync_warp();
    const int first_warp = warp_index() / SEGMENTS * SEGMENTS;
    FOR(u, SHARE / N) {
      const int element = warp_index() % SEGMENTS * 32 * SHARE + (u * 32 + lane_index()) * N;
      float values[SEGMENTS * N];
      FOR(s, SEGMENTS) exchange<N, false>(first_warp + s, element, values + s * N);
      transform_registers(values, [](int, int apart) { return apart >= N; });
      FOR(s, SEGMENTS) {
        store_scaled<N>(a, tile_start + first_warp * PER_WARP, s * PER_WARP + element,
                        values + s * N);
      }
    }
  }
};

template <bool USES_SHARED, class Shared = Tile>
INLINE void finish(const Arguments& a, i64 tile_start, float (&values)[VALUES]) {
  if constexpr (USES_SHARED) {
    auto& tile = shared_memory<Shared>();
    FOR(v, VECTORS)
      tile.template exchange<RUN, true>(warp_index(), element_of(v), values + v * RUN);
    if constexpr (TURNS) tile.transform_lanes();
    tile.finish(a, tile_start);
  } else {
    const i64 start = tile_start + warp_index() * PER_WARP;
    FOR(v, VECTORS) store_scaled<RUN>(a, start, element_of(v), values + v * RUN);
  }
}

KERNEL void fwht(const Arguments a) {
  const u64 tile_start = u64(block_index()) * TILE, start = tile_start + warp_index() * PER_WARP;
  const int part = start % WIDTH / SPAN;
  float values[VALUES] = {};

  wait_for_predecessor();
  release_successor();
  Packed<Real, RUN> runs[VECTORS][PARTS] = {};
  FOR(v, VECTORS) FOR(p, PARTS) {
    if (exists(a, start, element_of(v))) {
      const Real* run =
          address(a, a.x, a.x_strides, a.x_step, start + (p - part) * SPAN, element_of(v));
      runs[v][p] = load_as<Packed<Real, RUN>>(run);
    }
  }
  FOR(v, VECTORS) FOR(p, PARTS) {
    accumulate(Real{}, values + v * RUN, runs[v][p], count_ones(p & part) % 2 ? -1 : 1, p == 0);
  }
  transform_registers(values,
                      [](int, int apart) { return is_left(apart < RUN ? apart : 32 * apart); });
  FOR(bit, 5) FOR(i, VALUES) {
    if (!TURNS && is_left(RUN << bit)) values[i] = butterfly_across_lanes(values[i], 1 << bit);
  }
  finish<(TURNS || SEGMENTS > 1)>(a, tile_start, values);
}
