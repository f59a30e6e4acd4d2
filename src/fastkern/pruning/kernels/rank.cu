// The rank of matrices whose side the host knows.
#include "rank.cuh"

KERNEL void rank(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  const Workspace work(a, block_index());
  wait_for_predecessor();
  release_successor();
  double rows = a.rows;
  if (const auto is_real = static_cast<const u8*>(a.real_rows)) {
    rows = 0;
    for (i64 i = lane_index(); i < a.rows; i += 32)
      rows += load(is_real + block_index() * a.rows + i);
    rows = sum_across<32>(rows);
  }
  tridiagonalize(shared, work);
  const int found =
      rank_of(shared, work, a.rtol ? a.rtol : max<double>(rows, a.columns) * 0x1p-23);
  i64* out = a.out + locate(block_index(), a.sizes, a.out_strides);
  if (thread_index() == 0) store<i64>(out, a.real_rows && !rows ? NO_RANK : found);
}
