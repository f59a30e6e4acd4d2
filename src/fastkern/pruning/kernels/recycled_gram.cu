// The Gram matrix of each item's recycled tokens.
#include "gram.cuh"
#include "dropped.cuh"

KERNEL void recycled_gram(const Arguments a) {
  const GramTile tile(a.side);
  const Real* tokens = a.visual + tile.item * a.visual_strides[0];
  wait_for_predecessor();
  release_successor();
  const Dropped dropped(a, tile.item);
  const auto row_at = [&](int row) { return tokens + dropped.position(row) * a.visual_strides[1]; };
  const auto offset_of = [&](i64 column) { return column * a.visual_strides[2]; };
  const Workspace work(a, tile.item);
  tile.compute<VECTOR_WIDTH>(work, dropped.recycled, a.width, row_at, offset_of);
}
