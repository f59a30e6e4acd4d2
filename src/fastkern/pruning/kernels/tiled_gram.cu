// The Gram matrix of many recycled tokens. A block takes 128 x 128 products and each warp 64 x 32,
// so that the fp64 tensor cores bound it. All sums run in one order, as in gram.cuh.
#include "gram.cuh"
#include "dropped.cuh"

constexpr int SIZE = 128, STEP = 16, ROWS_AT_ONCE = THREADS / STEP, LOADS = 2 * SIZE / ROWS_AT_ONCE;

// The tile's rows and then its columns. The padding spreads a fragment over all banks.
using Stage = double[2 * SIZE][STEP + 4];

KERNEL void tiled_gram(const Arguments a) {
  const GramTile tile(a.side, SIZE);
  wait_for_predecessor();
  release_successor();
  const Dropped dropped(a, tile.item);
  const int count = dropped.recycled, width = a.width;
  if (tile.left > tile.top || tile.top >= count) return;

  const int own_row = thread_index() / STEP, own_column = thread_index() % STEP;
  int positions[LOADS];
  FOR(i, LOADS) {
    const int row = (i < LOADS / 2 ? tile.top : tile.left - SIZE) + i * ROWS_AT_ONCE + own_row;
    positions[i] = dropped.position(min(row, count - 1));
  }
  Real values[LOADS];
  const auto fetch = [&](int start) {
    const Real* column = a.visual + tile.item * a.visual_strides[0] +
                         min(start + own_column, width - 1) * a.visual_strides[2];
    FOR(i, LOADS) values[i] = load(column + positions[i] * a.visual_strides[1]);
  };

  const int top = warp_index() / 4 * 64 + lane_index() / 4, left = warp_index() % 4 * 32;
  double sums[4][4][4] = {};
  fetch(0);
  ROLLED for (int start = 0; start < width; start += STEP) {
    // With two stages, one barrier a step keeps the writers off the one that is being read.
    Stage& stage = shared_memory<Stage[2]>()[start / STEP % 2];
    const bool is_inside = start + own_column < width;
    FOR(i, LOADS)
      stage[i * ROWS_AT_ONCE + own_row][own_column] = is_inside ? to_double(values[i]) : 0;
    sync_block();
    fetch(start + STEP);
    FOR(k, STEP / 4) {
      const int depth = 4 * k + lane_index() % 4;
      double columns[4];
      FOR(j, 4) columns[j] = stage[SIZE + left + 8 * j + lane_index() / 4][depth];
      FOR(i, 4) {
        const double upper = stage[top + 16 * i][depth], lower = stage[top + 16 * i + 8][depth];
        FOR(j, 4) multiply(sums[i][j], upper, lower, columns[j]);
      }
    }
  }

  const Workspace work(a, tile.item);
  FOR(i, 4) FOR(j, 4) FOR(k, 4) {
    const int row = tile.top + top + 16 * i + k / 2 * 8;
    const int column = tile.left + left + 8 * j + lane_index() % 4 * 2 + k % 2;
    if (row < count && column <= row) store(work.row(row) + column, sums[i][j][k]);
    if (row < count && column < row) store(work.row(column) + row, sums[i][j][k]);
  }
}
