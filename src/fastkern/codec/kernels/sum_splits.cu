// Adds up `grid_product`'s partial sums, [split][token][row], in a fixed order, and then the bias.
// A block takes BATCH * THREADS rows of one token.

KERNEL void sum_splits(const Arguments a) {
  const u32 parts = cdiv(int(a.rows), BATCH * THREADS), token = block_index() / parts;
  const int first_row = block_index() % parts * BATCH * THREADS + thread_index();
  const auto bias = static_cast<const Real*>(a.bias);
  Real* out = a.out + locate(token, a.sizes, a.out_strides);
  wait_for_predecessor();
  release_successor();
  float terms[BATCH][MAX_SPLITS];
  Real addends[BATCH];
  FOR(i, BATCH) {
    const int row = min(first_row + i * THREADS, int(a.rows) - 1);
    addends[i] = bias ? load(bias + row * a.bias_stride) : Real{};
    FOR(split, MAX_SPLITS) {
      // The plan keeps the partial sums few enough for 32 bits.
      const u32 place = (split * u32(a.tokens) + token) * u32(a.rows) + row;
      terms[i][split] = split < int(a.splits) ? load(a.partials + place) : 0;
    }
  }
  FOR(i, BATCH) {
    const int row = first_row + i * THREADS;
    float total = 0;
    FOR(split, MAX_SPLITS) total += terms[i][split];
    total += to_float(addends[i]);
    if (row < a.rows) store_floats<1>(out + row * a.out_stride, &total);
  }
}
