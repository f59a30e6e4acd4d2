// An item's dropped tokens, from the best score to the worst. `counts` in reference.py sizes them.
#pragma once

struct Dropped {
  const int* order;
  int tokens, count, recycled, centers;

  INLINE Dropped(const Arguments& a, int item)
      : order(a.order + item * a.tokens), tokens(a.tokens) {
    const i64 rank = min(load(a.ranks + item), a.tokens);
    count = rank < 0 ? 0 : min(int(a.prune * (tokens - rank)), tokens - 1);
    recycled = a.center ? int(a.recycle * count) : 0;
    centers = max(int(a.center * recycled), 1);
  }

  // A negative index counts back into the tokens that stay.
  INLINE int position(int index) const { return load(order + tokens - count + index); }
};
