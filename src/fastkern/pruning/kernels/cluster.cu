// Clusters one item's recycled tokens by density peaks, as `assign_tokens` in reference.py does.
// Four neighbouring lanes take a token, and share out the others.
#include "dropped.cuh"
#include "workspace.cuh"

constexpr int TEAM = 4, DROPPED = -1;
constexpr double FAR = 1e300;
enum { NORM, POSITION, DENSITY, MERIT, CENTER_WEIGHT };

INLINE double min_in_team(double value) {
  FOR(bit, 2) value = min(value, shuffle_xor(value, 1 << bit));
  return value;
}

struct Clustering {
  Workspace work;
  int count;

  INLINE double get(int which, int token) const { return load(work.vector(which) + token); }
  INLINE double dot(int i, int j) const { return load(work.row(j) + i); }
  INLINE double square_distance(int i, int j) const {
    return max(get(NORM, i) + get(NORM, j) - 2 * dot(i, j), 0.0);
  }
  // Of two equal values, the one at the lower position wins.
  INLINE bool beats(int which, int j, int i) const {
    const double theirs = get(which, j), own = get(which, i);
    return (theirs > own) | ((theirs == own) & (get(POSITION, j) < get(POSITION, i)));
  }

  template <class Visit>
  INLINE void for_others(Visit visit) const {
    for (int j = thread_index() % TEAM; j < count; j += TEAM) visit(j);
  }

  // Spare teams repeat the last token, because whole warps must shuffle.
  template <class Compute, class Keep>
  INLINE void for_each(Compute compute, Keep keep) const {
    ROLLED for (int first = warp_index() * 32 / TEAM; first < count; first += THREADS / TEAM) {
      const int i = first + lane_index() / TEAM;
      const auto value = compute(min(i, count - 1));
      if (i < count && thread_index() % TEAM == 0) keep(i, value);
    }
    sync_block();
  }
  template <class Compute>
  INLINE void fill(int which, Compute compute) const {
    for_each(compute, [&](int i, double value) { store(work.vector(which) + i, value); });
  }

  // Each round finds the next larger distance, and how many tokens share it.
  INLINE double log_density(int i, int neighbors) const {
    double sum = 0, reached = -1, left = neighbors;
    ROLLED for (int round = 0; round < neighbors; round++) {
      double nearest = FAR, ties = 0;
      for_others([&](int j) {
        const double square = square_distance(i, j);
        if (j == i || square <= reached || square > nearest) return;
        ties = square == nearest ? ties + 1 : 1, nearest = square;
      });
      reached = min_in_team(nearest);
      const double taken = min(sum_across<TEAM>(nearest == reached ? ties : 0), left);
      sum += taken * reached, left -= taken;
    }
    return -sum / max(neighbors, 1);
  }

  INLINE double log_merit(int i) const {
    double nearest = FAR, farthest = 0;
    for_others([&](int j) {
      const double square = square_distance(i, j);
      farthest = max(farthest, square);
      if (beats(DENSITY, j, i)) nearest = min(nearest, square);
    });
    return get(DENSITY, i) + log(min(min_in_team(nearest), -min_in_team(-farthest))) / 2;
  }

  // One over its length for a centre, and negative for the others.
  INLINE double center_weight(int i, int centers) const {
    int better = 0;
    for_others([&](int j) { better += beats(MERIT, j, i); });
    if (sum_across<TEAM>(double(better)) >= centers) return -1;
    return get(NORM, i) > 0 ? inverse_sqrt(get(NORM, i)) : 0;
  }

  INLINE i64 center_of(int i) const {
    double best = FAR, position = FAR;
    for_others([&](int j) {
      const double weight = get(CENTER_WEIGHT, j), loss = -dot(i, j) * weight,
                   at = get(POSITION, j);
      if (weight >= 0 && (loss < best || (loss == best && at < position)))
        best = loss, position = at;
    });
    const double found = min_in_team(best == min_in_team(best) ? position : FAR);
    return get(CENTER_WEIGHT, i) >= 0 ? get(POSITION, i) : found;
  }
};

KERNEL void cluster(const Arguments a) {
  wait_for_predecessor();
  release_successor();
  const Dropped dropped(a, block_index());
  const Clustering c{Workspace(a, block_index()), dropped.recycled};
  const auto assign = [&](int index, i64 target) {
    const i64 offset =
        block_index() * a.out_strides[0] + dropped.position(index) * a.out_strides[1];
    store(a.out + offset, target);
  };

  double trace = 0;
  for (int i = lane_index(); i < c.count; i += 32) trace += c.dot(i, i);
  const bool prunes = is_finite(sum_across<32>(trace));
  for (int i = dropped.count - dropped.tokens + thread_index(); i < dropped.count; i += THREADS)
    assign(i, prunes && i >= 0 ? DROPPED : dropped.position(i));
  if (!prunes) return;

  for (int i = thread_index(); i < c.count; i += THREADS) {
    store(c.work.vector(NORM) + i, c.dot(i, i));
    store<double>(c.work.vector(POSITION) + i, dropped.position(i));
  }
  sync_block();
  c.fill(DENSITY, [&](int i) { return c.log_density(i, min<i64>(a.neighbors, c.count - 1)); });
  c.fill(MERIT, [&](int i) { return c.log_merit(i); });
  c.fill(CENTER_WEIGHT, [&](int i) { return c.center_weight(i, dropped.centers); });
  c.for_each([&](int i) { return c.center_of(i); }, assign);
}
