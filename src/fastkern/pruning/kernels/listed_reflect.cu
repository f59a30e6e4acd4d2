// All of reflect.cu's steps in one launch, for a side that only the GPU knows.
//
// The blocks of those launches become tasks, numbered in order. A block takes the next one, and
// waits until all of the earlier steps' are finished. Running blocks hold those, so it cannot
// deadlock, however few blocks the GPU runs at once.
#include "listed.cuh"
#include "reflect.cuh"

KERNEL void listed_reflect(const Arguments a) {
  const int item = block_index() / a.blocks;
  u32* counters = reinterpret_cast<u32*>(a.counters) + item * COUNTERS;
  u32& task = shared_memory<u32>();
  wait_for_predecessor();
  release_successor();
  const Workspace work = Listed(a, item).work;

  int pivot = work.side - 1;
  u32 first_task = 0;
  while (pivot >= SIDE_IN_REGISTERS) {
    if (thread_index() == 0) task = count_up(counters + TAKEN);
    sync_block();
    const u32 own = task;
    while (pivot >= SIDE_IN_REGISTERS && own - first_task >= cdiv(pivot, WARPS))
      first_task += cdiv(pivot--, WARPS);
    if (pivot < SIDE_IN_REGISTERS) return;
    if (thread_index() == 0) wait_for_count(counters + FINISHED, first_task);
    sync_block();
    reflect_row(work, pivot, (own - first_task) * WARPS + warp_index());
    sync_block();
    if (thread_index() == 0) count_up(counters + FINISHED);
  }
}
