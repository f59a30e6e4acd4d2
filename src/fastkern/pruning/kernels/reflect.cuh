// One step for a matrix too large for a block's registers. A warp applies the last step's
// reflection to one row, and computes that row's entries of this step's v and p.
#pragma once
#include "householder.cuh"

INLINE void reflect_row(const Workspace& work, int pivot, int row) {
  if (row >= pivot) return;
  const int parity = pivot % 2;
  const auto last_step = [&](int which, int i) {
    return pivot == work.side - 1 ? 0 : load(work.vector(which + 1 - parity) + i);
  };
  double overlap = 0;
  for (int j = lane_index(); j <= pivot; j += 32) overlap += last_step(V, j) * last_step(P, j);
  overlap = sum_across<32>(overlap);
  const auto updated = [&](int i, int j) {
    const double vi = last_step(V, i), vj = last_step(V, j);
    return load(work.row(i) + j) - vi * last_step(P, j) - (last_step(P, i) - overlap * vi) * vj;
  };

  const double last = updated(pivot, pivot - 1), own_last = updated(row, pivot - 1);
  const double own = updated(pivot, row), diagonal = updated(pivot, pivot);
  sync_warp();
  double square_norm = 0, product = 0;
  ROLLED for (int start = lane_index(); start < pivot; start += 32 * 8) {
    double x[8], entries[8];
    FOR(i, 8) {
      const int j = start + 32 * i < pivot ? start + 32 * i : start;
      x[i] = updated(pivot, j), entries[i] = updated(row, j);
    }
    FOR(i, 8) {
      if (start + 32 * i >= pivot) continue;
      square_norm += x[i] * x[i], product += entries[i] * x[i];
      store(work.row(row) + start + 32 * i, entries[i]);
    }
  }
  const Reflection reflection(sum_across<32>(square_norm), last);
  product = sum_across<32>(product) + reflection.shift * own_last;
  if (lane_index() > 0) return;
  const double shifted = row == pivot - 1 ? own + reflection.shift : own;
  store(work.vector(V + parity) + row, reflection.scale * shifted);
  store(work.vector(P + parity) + row, reflection.scale * product);
  if (row > 0) return;
  store(work.vector(DIAGONAL) + pivot, diagonal);
  store(work.vector(OFF_DIAGONAL) + pivot, reflection.norm);
}
