// Sorts an item's tokens by target and then by position, and finds where each target's members
// start. A warp counts what precedes each of its tokens, and what precedes their positions as
// targets.

constexpr int OWN = 4;

KERNEL void group(const Arguments a) {
  const int tokens = a.tokens, blocks = cdiv(tokens + 1, OWN * WARPS);
  const i64 item = block_index() / blocks;
  const int first = (block_index() % blocks * WARPS + warp_index()) * OWN;
  wait_for_predecessor();
  release_successor();
  if (first > tokens) return;
  // What is dropped comes last.
  const auto target_of = [&](int i) {
    return int(min(u64(load(a.targets + item * tokens + i)), u64(tokens)));
  };

  int own[OWN];
  FOR(i, OWN) own[i] = first + i < tokens ? target_of(first + i) : 0;
  u32 starts[OWN] = {}, slots[OWN] = {};
  for (int other = lane_index(); other < tokens; other += 32) {
    const int theirs = target_of(other);
    FOR(i, OWN) starts[i] += theirs < first + i, slots[i] += theirs < own[i] + (other < first + i);
  }
  FOR(i, OWN) {
    const int token = first + i;
    u32 start = starts[i], slot = slots[i];
    FOR(b, 5) start += shuffle_word_xor(start, 1 << b), slot += shuffle_word_xor(slot, 1 << b);
    if (lane_index() > 0) continue;
    if (token <= tokens) store<int>(a.starts + item * (tokens + 1) + token, start);
    if (token < tokens) store(a.members + item * tokens + slot, token);
  }
}
