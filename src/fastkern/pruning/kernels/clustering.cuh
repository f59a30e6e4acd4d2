// Clusters recycled tokens by density peaks, as `_centers_of` in step_reference.py does.
#pragma once
#include "dropped.cuh"
#include "workspace.cuh"

constexpr int DROPPED = -1;
constexpr double FAR = 1e300;
enum { NORM, POSITION, DENSITY, MERIT, CENTER_WEIGHT };

// TEAM neighbouring lanes take a token, and share out the others.
template <int TEAM>
struct Clustering {
  Workspace work;
  int count;

  INLINE static double min_in_team(double value) {
    UNROLL for (int mask = 1; mask < TEAM; mask *= 2) value = min(value, shuffle_xor(value, mask));
    return value;
  }

  INLINE double get(int which, int token) const { return load(work.vector(which) + token); }
  // The matrix is symmetric, so a warp reads it in whichever direction its lanes lie.
  INLINE double dot(int i, int j) const {
    return load(TEAM == 32 ? work.row(i) + j : work.row(j) + i);
  }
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

  // Each round finds the next larger distance, and how many tokens share it. Only the lanes whose
  // nearest was taken look again.
  INLINE double log_density(int i, int neighbors) const {
    double sum = 0, reached = -1, left = neighbors, nearest = -1, ties = 0;
    ROLLED for (int round = 0; round < neighbors; round++) {
      if (nearest == reached) {
        nearest = FAR, ties = 0;
        for_others([&](int j) {
          const double square = square_distance(i, j);
          if (j == i || square <= reached || square > nearest) return;
          ties = square == nearest ? ties + 1 : 1, nearest = square;
        });
      }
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
