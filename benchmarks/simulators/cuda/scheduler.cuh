// Follows a kernel's source, and runs the kernel named ENTRY over a grid, one cluster at a time.
namespace emulator {

inline const Arguments* arguments;
inline char stacks[FIBERS][STACK_BYTES];

inline void run_fiber() {
  yield();
  ENTRY(*arguments);
  self().done = true;
  state.idle_turns = 0;
  yield();
}

// Returns once the current fiber yields. `setjmp` switches faster than `swapcontext`.
__attribute__((noinline)) inline void enter(bool is_new) {
  static ucontext_t context;
  if (_setjmp(state.scheduler)) return;
  if (!is_new) _longjmp(self().context, 1);
  if (!context.uc_stack.ss_sp) getcontext(&context);
  context.uc_stack = {stacks[state.current], 0, STACK_BYTES};
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
}

inline void run_cluster(bool backwards) {
  memset(state.fibers, 0, sizeof state.fibers);
  for (state.current = 0; state.current < FIBERS; state.current++) enter(true);
  // A warp runs for as long as it can, so that it gets as far ahead of the others as it may.
  for (int done = 0, stalls = 0, turn = 0; done < FIBERS && !state.fault; turn++) {
    const int warp = turn % (FIBERS / 32);
    bool moved = false;
    for (state.idle_turns = 0; state.idle_turns++ < 2 && !state.fault; moved |= !state.idle_turns) {
      for (int lane = 0; lane < 32 && !state.fault; lane++) {
        state.current = backwards ? FIBERS - 1 - 32 * warp - lane : 32 * warp + lane;
        if (!self().done) enter(false), done += self().done;
      }
    }
    stalls = moved ? 0 : stalls + 1;
    if (stalls > FIBERS / 32) state.fault = "a deadlock";
  }
}

}  // namespace emulator

extern "C" const char* run(const Arguments* arguments, int blocks, const emulator::Region* regions,
                           int region_count, bool may_load_early, bool backwards) {
  using emulator::state;
  constexpr int MARGIN = 4096;
  // Shared memory starts as NaNs, and so do the margins, which must stay as they are.
  alignas(32) static char shared[CLUSTER_BLOCKS][SHARED_BYTES + 2 * MARGIN];
  memset(&state, 0, sizeof state);
  emulator::arguments = arguments;
  state.regions = regions, state.region_count = region_count;
  state.blocks = blocks, state.may_load_early = may_load_early;
  for (; state.first_block < blocks && !state.fault; state.first_block += CLUSTER_BLOCKS) {
    memset(shared, 0xFF, sizeof shared);
    for (int rank = 0; rank < CLUSTER_BLOCKS; rank++) state.shared[rank] = shared[rank] + MARGIN;
    emulator::run_cluster(backwards);
    for (const char* block : state.shared)
      for (int i = 0; i < MARGIN; i++)
        if (u8(block[-1 - i] & block[SHARED_BYTES + i]) != 0xFF)
          return "a store outside shared memory";
  }
  return state.fault;
}
