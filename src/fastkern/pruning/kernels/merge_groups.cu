// Sums the groups that group.cu found, in the order of their positions, as merge.py does. The rows
// are those that `items` and `positions` name, or without them every item's every position.

constexpr int IN_FLIGHT = 4;

KERNEL void merge_groups(const Arguments a) {
  const u32 blocks = cdiv(a.vectors, THREADS), row = block_index() / blocks;
  const int vector = block_index() % blocks * THREADS + thread_index();
  wait_for_predecessor();
  release_successor();
  if (vector >= a.vectors) return;
  u64 item, position;
  Real* out = a.out + vector * VECTOR_WIDTH * a.out_strides[2];
  if (const auto items = static_cast<const i64*>(a.items)) {
    item = load(items + row * a.item_stride);
    position = load(static_cast<const i64*>(a.positions) + row * a.position_stride);
    out += row * a.out_strides[1];
  } else {
    item = row / u32(a.tokens), position = row % u32(a.tokens);
    out += item * a.out_strides[0] + position * a.out_strides[1];
  }

  int first = 0, end = 0;
  if (item < a.batch && position < a.tokens) {
    const int* starts = a.starts + item * (a.tokens + 1) + position;
    first = load(starts), end = load(starts + 1);
  }
  const Real* visual =
      a.visual + item * a.visual_strides[0] + vector * VECTOR_WIDTH * a.visual_strides[2];
  float sums[VECTOR_WIDTH];
  // Unlike 0, -0 leaves a lone token's bits as they are.
  FOR(i, VECTOR_WIDTH) sums[i] = first < end ? -0.f : 0.f;
  ROLLED for (int start = first; start < end; start += IN_FLIGHT) {
    // Loads past the end repeat the last member, so that no branch keeps them from overlapping.
    int members[IN_FLIGHT];
    float values[IN_FLIGHT][VECTOR_WIDTH];
    FOR(k, IN_FLIGHT) members[k] = load(a.members + item * a.tokens + min(start + k, end - 1));
    FOR(k, IN_FLIGHT)
      load_floats<VECTOR_WIDTH>(values[k], visual + members[k] * a.visual_strides[1]);
    FOR(k, IN_FLIGHT) FOR(i, VECTOR_WIDTH) sums[i] += start + k < end ? values[k][i] : -0.f;
  }
  if (a.mean && end - first > 1) FOR(i, VECTOR_WIDTH) sums[i] /= end - first;
  store_floats<VECTOR_WIDTH>(out, sums);
}
