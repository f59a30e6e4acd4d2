// Sorts an item's tokens by target and then by position, and finds where each target's members
// start. A warp counts what precedes one token, and what precedes its position as a target.

KERNEL void group(const Arguments a) {
  const int tokens = a.tokens, blocks = cdiv(tokens + 1, WARPS);
  const i64 item = block_index() / blocks;
  const int token = block_index() % blocks * WARPS + warp_index();
  wait_for_predecessor();
  release_successor();
  if (token > tokens) return;
  // What is dropped comes last.
  const auto target_of = [&](int i) {
    return int(min(u64(load(a.targets + item * tokens + i)), u64(tokens)));
  };

  const int own = token < tokens ? target_of(token) : 0;
  u32 start = 0, slot = 0;
  for (int other = lane_index(); other < tokens; other += 32) {
    const int theirs = target_of(other);
    start += theirs < token;
    slot += theirs < own + (other < token);
  }
  FOR(bit, 5) start += shuffle_word_xor(start, 1 << bit), slot += shuffle_word_xor(slot, 1 << bit);
  if (lane_index() > 0) return;
  store<int>(a.starts + item * (tokens + 1) + token, start);
  if (token < tokens) store(a.members + item * tokens + slot, token);
}
