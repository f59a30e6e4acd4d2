// Each matrix's Gram matrix over its shorter side.
#include "gram.cuh"

KERNEL void gram(const Arguments a) {
  const GramTile tile(a.side);
  const Real* matrix = a.matrices + locate(tile.item, a.sizes, a.matrix_strides);
  wait_for_predecessor();
  release_successor();
  const auto row_at = [&](int row) { return matrix + row * a.row_stride; };
  const auto offset_of = [&](i64 column) { return column * a.stride; };
  tile.compute(Workspace(a, tile.item), a.side, a.length, row_at, offset_of);
}
