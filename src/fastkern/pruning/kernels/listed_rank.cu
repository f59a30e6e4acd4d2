// The rank of each item's real rows and columns.
#include "listed.cuh"
#include "rank.cuh"

KERNEL void listed_rank(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  wait_for_predecessor();
  release_successor();
  const Listed listed(a, block_index());
  tridiagonalize(shared, listed.work);
  const double rtol = a.rtol ? a.rtol : max(listed.rows, listed.columns) * 0x1p-23;
  const int found = rank_of(shared, listed.work, rtol);
  i64* out = a.out + locate(block_index(), a.sizes, a.out_strides);
  if (thread_index() == 0) store<i64>(out, listed.rows ? found : NO_RANK);
}
