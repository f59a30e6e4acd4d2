// One step of the reduction, for matrices whose side the host knows.
#include "reflect.cuh"

KERNEL void reflect(const Arguments a) {
  const int pivot = a.pivot, blocks = cdiv(pivot, WARPS);
  const int row = block_index() % blocks * WARPS + warp_index();
  const Workspace work(a, block_index() / blocks);
  wait_for_predecessor();
  release_successor();
  reflect_row(work, pivot, row);
}
