// The Gram matrix of each item's recycled tokens.
#include "gram.cuh"
#include "losers.cuh"

KERNEL void recycled_gram(const Arguments a) {
  const GramTile tile(a.side);
  const Real* tokens = a.visual + tile.item * a.visual_strides[0];
  wait_for_predecessor();
  release_successor();
  const Losers losers(a, tile.item);
  const auto row_at = [&](int row) { return tokens + losers.position(row) * a.visual_strides[1]; };
  tile.compute(Work(a, tile.item), losers.recycled, a.width, a.visual_strides[2], row_at);
}
