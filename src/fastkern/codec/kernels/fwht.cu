// The Walsh-Hadamard transform of rows of WIDTH. A block takes a tile of the flattened rows.
//
// With PARTS > 1, several blocks share a row: each reads all of it, does the widest steps while
// it loads, and finishes only its own part.
#include "butterflies.cuh"

constexpr int SPAN = WIDTH / PARTS, VALUES = VECTORS * VECTOR_WIDTH, PER_WARP = 32 * VALUES;
constexpr int TILE = WARPS * PER_WARP, SEGMENTS = max(SPAN / PER_WARP, 1);

// The tensor cores widen 16-bit input and take its steps 1, 8 and 16, which spares two shuffles.
constexpr bool USES_MMA = !TRANSPOSES && VECTOR_WIDTH == 8 && SPAN >= 32;

INLINE bool is_pending(int distance) {
  return distance < SPAN && !(USES_MMA && distance & (1 | 8 | 16));
}

// Elements count from `start`, which is a multiple of a power of two above them.
INLINE bool exists(const Arguments& a, u64 start, u32 element) {
  return TILE <= WIDTH || int(element) < int(min<i64>(a.rows * WIDTH - start, TILE));
}

template <class Strides>
INLINE Real* address(const Arguments& a, Real* first, const Strides& strides, i64 stride, u64 start,
                     u32 element) {
  if constexpr (CONTIGUOUS) return first + start + element;
  // Split so that the compiler sees which elements share a row.
  const int column = start % WIDTH + element % WIDTH;
  return first + locate(start / WIDTH + element / WIDTH, a.sizes, strides) +
         column * (VECTOR_WIDTH > 1 ? 1 : stride);
}

// Adds `sign` times a vector of the input to `values`.
template <class T, class Loaded>
INLINE void accumulate(T, float* values, Loaded vector, float sign, bool is_first) {
  if constexpr (USES_MMA) {
    const int column = lane_index() / 4, row = lane_index() % 4 * 2;
    const float even = count_ones(row & column) % 2 ? -sign : sign;
    const u32 hadamard = pack(T{}, even, column % 2 ? -even : even);
    FOR(i, 2) multiply(T{}, values + 4 * i, vector[2 * i], vector[2 * i + 1], hadamard);
  } else {
    float wide[VECTOR_WIDTH];
    upcast<VECTOR_WIDTH, T>(wide, vector);
    FOR(j, VECTOR_WIDTH) values[j] = is_first ? wide[j] : values[j] + sign * wide[j];
  }
}

template <int N>
INLINE void store_scaled(const Arguments& a, u64 warp_start, u32 element, float* values) {
  if (!exists(a, warp_start, element)) return;
  FOR(j, N) values[j] *= a.scale;
  store_floats<N>(address(a, a.out, a.out_strides, a.out_stride, warp_start, element), values);
}

// Where in the warp's elements the lane's values[vector * VECTOR_WIDTH] starts.
INLINE int element_of(int vector) { return (vector * 32 + lane_index()) * VECTOR_WIDTH; }

// The tile in shared memory. Padding spreads a column over the banks. A lane's eight floats take
// two accesses, and swapping them in every other row of banks spreads those.
struct Tile {
  alignas(16) float padded[TILE / 32 * 33];

  INLINE float& at(int warp, u32 element) {
    const u32 swapped = VECTOR_WIDTH == 8 ? element ^ (element >> 3 & 4) : element;
    return padded[warp * (33 * VALUES) + swapped + element / (32 * VECTOR_WIDTH) * VECTOR_WIDTH];
  }

  template <int N, bool PUT>
  INLINE void exchange(int warp, int element, float* values) {
    constexpr int CHUNK = min(N, 4);
    FOR(i, N / CHUNK) {
      auto& place = reinterpret_cast<Vector<float, CHUNK>&>(at(warp, element + i * CHUNK));
      Vector<float, CHUNK> chunk;
      if constexpr (PUT) {
        FOR(j, CHUNK) chunk[j] = values[i * CHUNK + j];
        place = chunk;
      } else {
        chunk = place;
        FOR(j, CHUNK) values[i * CHUNK + j] = chunk[j];
      }
    }
  }

  // The steps between lanes. Transposing the warp's values costs less than shuffling them.
  INLINE void transform_lanes() {
    sync_warp();
    FOR(pass, VALUES / 32) {
      const u32 index = pass * 32 + lane_index(), j = index % VECTOR_WIDTH;
      float* row = &at(warp_index(), index / VECTOR_WIDTH * 32 * VECTOR_WIDTH);
      const auto place = [&](int lane) -> float& {
        return row[lane * VECTOR_WIDTH + (VECTOR_WIDTH == 8 ? j ^ (lane & 4) : j)];
      };
      float column[32];
      FOR(lane, 32) column[lane] = place(lane);
      transform_registers(column, [](int, int apart) { return is_pending(apart * VECTOR_WIDTH); });
      FOR(lane, 32) place(lane) = column[lane];
    }
  }

  // The steps between warps. Each warp takes its share of every segment of its span.
  INLINE void finish(const Arguments& a, i64 tile_start) {
    constexpr int SHARE = VALUES / SEGMENTS, N = min(VECTOR_WIDTH, SHARE);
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
      tile.template exchange<VECTOR_WIDTH, true>(warp_index(), element_of(v),
                                                 values + v * VECTOR_WIDTH);
    if constexpr (TRANSPOSES) tile.transform_lanes();
    tile.finish(a, tile_start);
  } else {
    const i64 start = tile_start + warp_index() * PER_WARP;
    FOR(v, VECTORS) store_scaled<VECTOR_WIDTH>(a, start, element_of(v), values + v * VECTOR_WIDTH);
  }
}

KERNEL void fwht(const Arguments a) {
  const u64 tile_start = u64(block_index()) * TILE, start = tile_start + warp_index() * PER_WARP;
  const int part = start % WIDTH / SPAN;
  float values[VALUES] = {};

  wait_for_predecessor();
  release_successor();
  Packed<Real, VECTOR_WIDTH> vectors[VECTORS][PARTS] = {};
  FOR(v, VECTORS) FOR(p, PARTS) {
    if (exists(a, start, element_of(v))) {
      const Real* source =
          address(a, a.x, a.x_strides, a.x_stride, start + (p - part) * SPAN, element_of(v));
      vectors[v][p] = load_as<Packed<Real, VECTOR_WIDTH>>(source);
    }
  }
  FOR(v, VECTORS) FOR(p, PARTS) {
    const float sign = count_ones(p & part) % 2 ? -1 : 1;
    accumulate(Real{}, values + v * VECTOR_WIDTH, vectors[v][p], sign, p == 0);
  }
  transform_registers(values, [](int, int apart) {
    return is_pending(apart < VECTOR_WIDTH ? apart : 32 * apart);
  });
  FOR(bit, 5) FOR(i, VALUES) {
    if (!TRANSPOSES && is_pending(VECTOR_WIDTH << bit))
      values[i] = butterfly_across_lanes(values[i], 1 << bit);
  }
  finish<(TRANSPOSES || SEGMENTS > 1)>(a, tile_start, values);
}
