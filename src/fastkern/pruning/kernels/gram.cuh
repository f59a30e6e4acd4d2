// The dot products of an item's rows, in fp64. A block takes a tile, and its warps share the sums.
#pragma once
#include "workspace.cuh"

constexpr int TILE = 16, DEPTH = 8;
static_assert(THREADS == TILE * TILE);

template <class T>
INLINE double to_double(T value) { return to_float(value); }
INLINE double to_double(double value) { return value; }

template <class T, int N>
INLINE double element_of(const Packed<T, N>& vector, int index) {
  if constexpr (sizeof(T) == 2 && N > 1) return half_of<T>(vector[index / 2], index % 2);
  else return to_double(vector[index]);
}

struct GramTile {
  int item, top, left;

  INLINE explicit GramTile(int side, int size = TILE) {
    const u32 tiles = cdiv(side, size), block = block_index();
    item = block / (tiles * tiles), top = block / tiles % tiles * size, left = block % tiles * size;
  }

  // Equal rows get equal products wherever they lie, because all sums run in the same order.
  // VECTOR neighbours along a row come in one load.
  template <int VECTOR = 1, class Row, class Offset>
  INLINE void compute(const Workspace& work, int rows, i64 length, Row row_at,
                      Offset offset_of) const {
    if (left > top || top >= rows) return;
    const Real* firsts[4];
    FOR(i, 4)
      firsts[i] = row_at(min((i < 2 ? top : left) + i % 2 * 8 + lane_index() / 4, rows - 1));

    double sums[2][4] = {};
    ROLLED for (i64 start = 4 * DEPTH * warp_index(); start < length; start += 4 * DEPTH * WARPS) {
      const i64 first = start + lane_index() % 4 * VECTOR;
      Packed<Real, VECTOR> values[DEPTH / VECTOR][4];
      FOR(k, DEPTH / VECTOR) FOR(i, 4) {
        const i64 offset = offset_of(min(first + 4 * VECTOR * k, length - VECTOR));
        values[k][i] = load_as<Packed<Real, VECTOR>>(firsts[i] + offset);
      }
      FOR(k, DEPTH / VECTOR) FOR(element, VECTOR) {
        const bool is_inside = first + 4 * VECTOR * k < length;
        double wide[4];
        FOR(i, 4) wide[i] = is_inside ? element_of(values[k][i], element) : 0;
        FOR(j, 2) multiply(sums[j], wide[0], wide[1], wide[2 + j]);
      }
    }

    auto& parts = shared_memory<double[WARPS][TILE][TILE]>();
    FOR(i, 2) FOR(j, 2) FOR(k, 2) {
      parts[warp_index()][8 * i + lane_index() / 4][8 * j + lane_index() % 4 * 2 + k] =
          sums[j][2 * i + k];
    }
    sync_block();
    const int down = thread_index() / TILE, across = thread_index() % TILE;
    double total = 0;
    FOR(warp, WARPS) total += parts[warp][down][across];
    const int row = top + down, column = left + across;
    if (row < rows && column <= row) store(work.row(row) + column, total);
    if (row < rows && column < row) store(work.row(column) + row, total);
  }
};
