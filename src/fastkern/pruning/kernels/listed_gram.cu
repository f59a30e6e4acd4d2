// The Gram matrix of each item's real rows and columns, over whichever are fewer.
#include "gram.cuh"
#include "listed.cuh"

KERNEL void listed_gram(const Arguments a) {
  const GramTile tile(a.side);
  const Real* matrix = a.matrices + locate(tile.item, a.sizes, a.matrix_strides);
  wait_for_predecessor();
  release_successor();
  if (tile.top + tile.left == 0 && thread_index() < COUNTERS)
    store(a.counters + tile.item * COUNTERS + thread_index(), 0);

  const Listed listed(a, tile.item);
  const bool is_wide = listed.rows <= listed.columns;
  const int* rows = a.row_list + tile.item * a.rows;
  const int* columns = a.column_list + tile.item * a.columns;
  const int *shorter = is_wide ? rows : columns, *longer = is_wide ? columns : rows;
  const i64 across = is_wide ? a.row_stride : a.column_stride;
  const i64 along = is_wide ? a.column_stride : a.row_stride;
  const auto row_at = [&](int i) { return matrix + load(shorter + i) * across; };
  const auto offset_of = [&](i64 i) { return load(longer + i) * along; };
  tile.compute(listed.work, listed.work.side, max(listed.rows, listed.columns), row_at, offset_of);
}
