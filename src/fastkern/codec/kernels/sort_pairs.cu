// Sorts pairs of a token and an expert by their expert: those of expert e are listed in `order`
// from starts[e] up to starts[e + 1]. A block takes one expert. Pairs that name no expert are
// listed nowhere, and their results are set to zero here.
#include "scan.cuh"

struct Shared {
  int earlier[WARPS], own[WARPS];
};

KERNEL void sort_pairs(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  const int pairs = a.pairs, expert = block_index(), experts = block_count();
  // Negative indices become too large.
  const auto expert_of = [&](int pair) { return u64(i64(load(a.index + pair * a.index_stride))); };

  wait_for_predecessor();
  release_successor();
  int earlier = 0, own = 0;
  for (int pair = thread_index(); pair < pairs; pair += THREADS) {
    const u64 found = expert_of(pair);
    earlier += found < expert, own += found == expert;
  }
  const int earlier_in_warp = sum_up_to_lane(earlier), own_in_warp = sum_up_to_lane(own);
  if (lane_index() == 31)
    shared.earlier[warp_index()] = earlier_in_warp, shared.own[warp_index()] = own_in_warp;
  sync_block();

  int place = own_in_warp - own;
  FOR(warp, WARPS) place += shared.earlier[warp] + (warp < warp_index() ? shared.own[warp] : 0);
  if (thread_index() == 0) store(a.starts + expert, place);
  if (thread_index() == THREADS - 1 && expert == experts - 1)
    store(a.starts + experts, place + own);
  for (int pair = thread_index(); pair < pairs; pair += THREADS)
    if (expert_of(pair) == expert) store(a.order + place++, pair);

  ROLLED for (int pair = warp_index() * experts + expert; pair < pairs; pair += WARPS * experts) {
    if (expert_of(pair) < experts) continue;
    for (int column = lane_index(); column < a.out_features; column += 32)
      store(a.out + pair * a.out_strides[0] + column * a.out_strides[1], Real{});
  }
}
