// Clusters many recycled tokens over the whole GPU. A warp takes a token, and each phase needs the
// last one's results for all tokens, so it is a launch of its own.
#include "clustering.cuh"

// As the planner counts them.
enum { NORMS, DENSITIES, MERITS, CENTERS, TARGETS };

KERNEL void cluster_phase(const Arguments a) {
  const int blocks = cdiv(int(a.side), WARPS), item = block_index() / blocks;
  const int i = block_index() % blocks * WARPS + warp_index();
  wait_for_predecessor();
  release_successor();
  const Dropped dropped(a, item);
  const Clustering<32> c{Workspace(a, item), dropped.recycled};
  const auto keep = [&](int which, double value) {
    if (lane_index() == 0) store(c.work.vector(which) + i, value);
  };
  const auto assign = [&](int index, i64 target) {
    store(a.out + item * a.out_strides[0] + dropped.position(index) * a.out_strides[1], target);
  };

  if (a.phase == TARGETS) {
    double trace = 0;
    c.for_others([&](int j) { trace += c.get(NORM, j); });
    const bool prunes = is_finite(sum_across<32>(trace));
    const int best = dropped.count - dropped.tokens, spared = prunes ? 0 : dropped.spared();
    for (int j = best + 32 * i + lane_index(); j < best + int(a.tokens); j += blocks * THREADS)
      if (!prunes || j < 0 || j >= c.count) assign(j, j < spared ? dropped.position(j) : DROPPED);
    if (!prunes) return;
  }
  if (i >= c.count) return;
  if (a.phase == NORMS) {
    keep(NORM, c.dot(i, i));
    keep(POSITION, dropped.position(i));
  } else if (a.phase == DENSITIES) {
    keep(DENSITY, c.log_density(i, min<i64>(a.neighbors, c.count - 1)));
  } else if (a.phase == MERITS) {
    keep(MERIT, c.log_merit(i));
  } else if (a.phase == CENTERS) {
    keep(CENTER_WEIGHT, c.center_weight(i, dropped.centers));
  } else {
    const i64 center = c.center_of(i);
    if (lane_index() == 0) assign(i, center);
  }
}
