// Lists an item's rows or its columns, the real ones first, and counts those. Without a mask, all
// are real.
#include "partition.cuh"

KERNEL void list_real(const Arguments a) {
  const i64 item = block_index() / 2;
  const bool takes_rows = block_index() % 2 == 0;
  const int size = takes_rows ? a.rows : a.columns;
  const u8* mask = takes_rows ? a.real_rows : static_cast<const u8*>(a.real_columns);
  int* list = (takes_rows ? a.row_list : a.column_list) + item * size;
  wait_for_predecessor();
  release_successor();
  const auto is_real = [&](int i) { return !mask || load(mask + item * size + i); };
  const auto place = [&](int i, int slot, bool) { store(list + slot, i); };
  const int count = partition(size, is_real, place);
  if (thread_index() == 0) store(a.counts + block_index(), count);
}
