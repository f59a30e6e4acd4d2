// Clusters one item's recycled tokens in one block.
#include "clustering.cuh"

constexpr int TEAM = 4;

// Spare teams repeat the last token, because whole warps must shuffle.
template <class Compute, class Keep>
INLINE void for_each(int count, Compute compute, Keep keep) {
  ROLLED for (int first = warp_index() * 32 / TEAM; first < count; first += THREADS / TEAM) {
    const int i = first + lane_index() / TEAM;
    const auto value = compute(min(i, count - 1));
    if (i < count && thread_index() % TEAM == 0) keep(i, value);
  }
  sync_block();
}

KERNEL void cluster(const Arguments a) {
  wait_for_predecessor();
  release_successor();
  const Dropped dropped(a, block_index());
  const Clustering<TEAM> c{Workspace(a, block_index()), dropped.recycled};
  const auto assign = [&](int index, i64 target) {
    const i64 offset =
        block_index() * a.out_strides[0] + dropped.position(index) * a.out_strides[1];
    store(a.out + offset, target);
  };
  const auto fill = [&](int which, auto compute) {
    const auto keep = [&](int i, double value) { store(c.work.vector(which) + i, value); };
    for_each(c.count, compute, keep);
  };

  double trace = 0;
  for (int i = lane_index(); i < c.count; i += 32) trace += c.dot(i, i);
  const bool prunes = is_finite(sum_across<32>(trace));
  const int best = dropped.count - dropped.tokens, spared = prunes ? 0 : dropped.spared();
  for (int i = best + thread_index(); i < best + int(a.tokens); i += THREADS)
    assign(i, i < spared ? dropped.position(i) : DROPPED);
  if (!prunes) return;

  for (int i = thread_index(); i < c.count; i += THREADS) {
    store(c.work.vector(NORM) + i, c.dot(i, i));
    store<double>(c.work.vector(POSITION) + i, dropped.position(i));
  }
  sync_block();
  fill(DENSITY, [&](int i) { return c.log_density(i, min<i64>(a.neighbors, c.count - 1)); });
  fill(MERIT, [&](int i) { return c.log_merit(i); });
  fill(CENTER_WEIGHT, [&](int i) { return c.center_weight(i, dropped.centers); });
  for_each(c.count, [&](int i) { return c.center_of(i); }, assign);
}
