// Finishes the reduction in one block's registers, then counts eigenvalues by Sturm's sequence.
#pragma once
#include "householder.cuh"

constexpr int GRID = 16, TILES = 8, SIDE = GRID * TILES, NO_RANK = -1;
static_assert(THREADS == GRID * GRID);

struct Shared {
  // Steps alternate between two copies of x, because one reads it until the next begins.
  double x[2][SIDE], p[SIDE], parts[GRID][SIDE + 1];
  u32 counts[2][WARPS];
};

// A thread holds every 16th row and column, so all stay busy as the matrix shrinks.
struct Corner {
  double entries[TILES][TILES];

  INLINE static int row(int tile) { return tile * GRID + thread_index() / GRID; }
  INLINE static int column(int tile) { return tile * GRID + thread_index() % GRID; }

  template <int N, class Vector>
  INLINE void update(Vector v, const double* p) {
    double vs[N], ps[N], overlap = 0;
    FOR(j, N) vs[j] = v(column(j)), ps[j] = p[column(j)], overlap += vs[j] * ps[j];
    overlap = sum_across<GRID>(overlap);
    FOR(i, N) {
      const double vi = v(row(i)), rest = p[row(i)] - overlap * vi;
      FOR(j, N) entries[i][j] = entries[i][j] - vi * ps[j] - rest * vs[j];
    }
  }

  template <int N>
  INLINE void step(Shared& shared, const Workspace& work, int pivot) {
    double* x = shared.x[pivot % 2];
    if (row(N - 1) == pivot) {
      FOR(j, N) x[column(j)] = column(j) < pivot ? entries[N - 1][j] : 0;
      if (column(N - 1) == pivot) store(work.vector(DIAGONAL) + pivot, entries[N - 1][N - 1]);
    }
    sync_block();
    double square_norm = 0;
    FOR(j, N) square_norm += x[column(j)] * x[column(j)];
    const Reflection reflection(sum_across<GRID>(square_norm), x[max(pivot - 1, 0)]);
    const auto v = [&](int i) {
      return reflection.scale * (x[i] + (i == pivot - 1 ? reflection.shift : 0));
    };
    double vs[N];
    FOR(j, N) vs[j] = v(column(j));
    FOR(i, N) {
      double part = 0;
      FOR(j, N) part += entries[i][j] * vs[j];
      shared.parts[column(0)][row(i)] = part;
    }
    if (thread_index() == 0) store(work.vector(OFF_DIAGONAL) + pivot, reflection.norm);
    sync_block();
    if (thread_index() < N * GRID) {
      double sums[4] = {};
      FOR(part, GRID) sums[part % 4] += shared.parts[part][thread_index()];
      shared.p[thread_index()] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    sync_block();
    update<N>(v, shared.p);
  }

  template <int N>
  INLINE void reduce(Shared& shared, const Workspace& work, int side) {
    ROLLED for (int pivot = min(side, N * GRID) - 1; pivot >= (N - 1) * GRID; pivot--)
      step<N>(shared, work, pivot);
    if constexpr (N > 1) reduce<N - 1>(shared, work, side);
  }
};

INLINE void tridiagonalize(Shared& shared, const Workspace& work) {
  const int side = min<i64>(work.side, SIDE);
  Corner corner;
  FOR(i, TILES) FOR(j, TILES) {
    const bool is_inside = corner.row(i) < side && corner.column(j) < side;
    corner.entries[i][j] = is_inside ? load(work.row(corner.row(i)) + corner.column(j)) : 0;
  }
  if (work.side > SIDE) {
    // `reflect` left its last reflection to be applied.
    if (thread_index() < SIDE) shared.p[thread_index()] = load(work.vector(P) + thread_index());
    sync_block();
    corner.update<TILES>([&](int i) { return load(work.vector(V) + i); }, shared.p);
  }
  corner.reduce<TILES>(shared, work, side);
  sync_block();
}

// Eigenvalues above `bound` times `unit`: the positive pivots of the shifted matrix.
INLINE int count_above(const Workspace& work, double bound, double unit) {
  const double scale = 1 / unit;
  double pivot = 1;
  int count = 0;
  for (int i = 0; i < work.side; i++) {
    const double off = load(work.vector(OFF_DIAGONAL) + i) * scale;
    pivot = load(work.vector(DIAGONAL) + i) * scale - bound - off * off * inverse(pivot);
    if (fabs(pivot) < 1e-100) pivot = -1e-100;
    count += pivot > 0;
  }
  return count;
}

// The largest entry, or NaN. The largest eigenvalue is one to three times as large.
INLINE double peak_of(const Workspace& work) {
  double peak = 0, fault = 0;
  for (int i = lane_index(); i < 2 * work.side; i += 32) {
    const double entry = load(work.vector(DIAGONAL) + i);
    peak = max(peak, entry), fault += entry - entry;
  }
  FOR(bit, 5) peak = max(peak, shuffle_xor(peak, 1 << bit));
  return peak + sum_across<32>(fault);
}

INLINE int rank_of(Shared& shared, const Workspace& work, double rtol) {
  const double peak = peak_of(work);
  if (!(peak > 0)) return peak == 0 ? 0 : NO_RANK;
  double largest = 1, width = 2;
  FOR(round, 2) {
    width /= THREADS;
    const bool is_below = count_above(work, largest + width * thread_index(), peak);
    const u32 highest = max_in_warp(is_below ? thread_index() : 0);
    if (lane_index() == 0) shared.counts[round][warp_index()] = highest;
    sync_block();
    largest += width * max_in_warp(shared.counts[round][lane_index() % WARPS]);
  }
  return warp_index() ? 0 : count_above(work, rtol * rtol * largest, peak);
}
