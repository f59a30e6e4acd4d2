// An item's dropped tokens, from the best score to the worst. `counts` in reference.py sizes them.
#pragma once

struct Losers {
  const int* order;
  int tokens, dropped, recycled, centers;

  INLINE Losers(const Arguments& a, int item) : order(a.order + item * a.tokens), tokens(a.tokens) {
    const i64 rank = min(load(a.ranks + item), a.tokens);
    dropped = rank < 0 ? 0 : min(int(a.prune * (tokens - rank)), tokens - 1);
    recycled = a.center ? int(a.recycle * dropped) : 0;
    centers = max(int(a.center * recycled), 1);
  }

  // A negative index counts back into the tokens that stay.
  INLINE int position(int index) const { return load(order + tokens - dropped + index); }
};
