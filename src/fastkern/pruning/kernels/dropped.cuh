// An item's dropped tokens, from the best score to the worst, and then its padding. `counts` and
// `budget_counts` in step_reference.py size them.
#pragma once

struct Dropped {
  const int* order;
  int tokens, count, recycled, centers;

  INLINE Dropped(const Arguments& a, int item)
      : order(a.order + item * a.tokens), tokens(a.tokens) {
    if constexpr (IS_MASKED) tokens = load(static_cast<const int*>(a.lengths) + item);
    if constexpr (HAS_BUDGET) {
      const int* offsets = static_cast<const int*>(a.cu_seqlens) + item;
      const int keep = min(max(i64(load(offsets + 1)) - load(offsets), 0), tokens);
      const int recyclable = a.center ? int(a.recycle * (tokens - keep)) : 0;
      centers = min(max(int(a.center * recyclable), 1), min(recyclable, keep / 2));
      count = tokens - keep + centers;
      recycled = centers ? min(int(a.recycle * count), a.side) : 0;
    } else {
      const i64 rank = min(load(static_cast<const i64*>(a.ranks) + item), tokens);
      count = rank < 0 ? 0 : max(min(int(a.prune * (tokens - rank)), tokens - 1), 0);
      recycled = a.center ? int(a.recycle * count) : 0;
      centers = max(int(a.center * recycled), 1);
    }
  }

  // A negative index counts back into the tokens that stay.
  INLINE int position(int index) const { return load(order + tokens - count + index); }
  // How many of the best stay after all, if the tokens to recycle are not finite.
  INLINE int spared() const { return HAS_BUDGET ? centers : count; }
};
