// The dot products of an item's rows, in fp64. A block takes a tile, and its warps share the sums.
#pragma once
#include "workspace.cuh"

constexpr int TILE = 16, DEPTH = 8;
static_assert(THREADS == TILE * TILE);

template <class T>
INLINE double to_double(T value) { return to_float(value); }
INLINE double to_double(double value) { return value; }

struct GramTile {
  int item, top, left;

  INLINE explicit GramTile(int side, int size = TILE) {
    const u32 tiles = cdiv(side, size), block = block_index();
    item = block / (tiles * tiles), top = block / tiles % tiles * size, left = block % tiles * size;
  }

  // Equal rows get equal products wherever they lie, because all sums run in the same order.
  template <class Row, class Offset>
  INLINE void compute(const Workspace& work, int rows, i64 length, Row row_at,
                      Offset offset_of) const {
    if (left > top || top >= rows) return;
    const Real* firsts[4];
    FOR(i, 4)
      firsts[i] = row_at(min((i < 2 ? top : left) + i % 2 * 8 + lane_index() / 4, rows - 1));

    double sums[2][2][2] = {};
    ROLLED for (i64 start = 4 * DEPTH * warp_index(); start < length; start += 4 * DEPTH * WARPS) {
      const i64 first = start + lane_index() % 4;
      Real values[DEPTH][4];
      FOR(k, DEPTH) FOR(i, 4)
        values[k][i] = load(firsts[i] + offset_of(min(first + 4 * k, length - 1)));
      FOR(k, DEPTH) {
        double wide[4];
        FOR(i, 4) wide[i] = first + 4 * k < length ? to_double(values[k][i]) : 0;
        FOR(i, 2) FOR(j, 2) multiply(sums[i][j], wide[i], wide[2 + j]);
      }
    }

    auto& parts = shared_memory<double[WARPS][TILE][TILE]>();
    FOR(i, 2) FOR(j, 2) FOR(k, 2) {
      parts[warp_index()][8 * i + lane_index() / 4][8 * j + lane_index() % 4 * 2 + k] =
          sums[i][j][k];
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
