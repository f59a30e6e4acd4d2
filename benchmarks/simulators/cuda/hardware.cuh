// Stands in for the runtime's hardware.cuh on a CPU. Each thread is a fiber that runs until it must
// wait, so a missing barrier shows as a wrong result in one of the two orders of running them.
#pragma once
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "types.cuh"

#define KERNEL
#define INLINE inline
#define UNROLL
#define ROLLED

namespace emulator {

constexpr int FIBERS = BLOCK_THREADS * CLUSTER_BLOCKS, STACK_BYTES = 1 << 15;

// A byte's rights, for each of a call's tensors. Bit 0 allows a load and bit 1 a store.
struct Region { u64 start, size; const u8* rights; };
struct Barrier { int arrived, phase; };
struct Fiber {
  jmp_buf context;
  bool done, has_waited, vote;
  int exchanges, cluster_phase, started_copies, finished_copies, copy_groups;
};
struct Copy { void* to; const void* from; int size, group; };

constexpr int MAX_COPIES = 256;
inline Copy copies[FIBERS][MAX_COPIES];

inline struct {
  const Region* regions;
  int region_count, blocks, first_block, current, idle_turns;
  bool may_load_early;
  const char* fault;
  jmp_buf scheduler;
  Fiber fibers[FIBERS];
  Barrier warps[FIBERS / 32], block[CLUSTER_BLOCKS][16], cluster;
  u32 mail[2][FIBERS][4];
  char* shared[CLUSTER_BLOCKS];
} state;

inline Fiber& self() { return state.fibers[state.current]; }
inline void yield() { if (!_setjmp(self().context)) _longjmp(state.scheduler, 1); }
inline void fail(const char* fault) { state.fault = fault, yield(); }

inline int arrive(Barrier& barrier, int size) {
  const int phase = barrier.phase;
  state.idle_turns = 0;
  if (++barrier.arrived == size) barrier = {0, phase + 1};
  return phase;
}
inline void wait(Barrier& barrier, int phase) { while (barrier.phase == phase) yield(); }
inline void meet(Barrier& barrier, int size) { wait(barrier, arrive(barrier, size)); }

// Posts words for the warp, and returns what all its lanes posted.
inline auto exchange(const u32* words, int count) {
  auto mail = state.mail[self().exchanges++ % 2];
  memcpy(mail[state.current], words, 4 * count);
  meet(state.warps[state.current / 32], 32);
  return mail + state.current / 32 * 32;
}

inline void check(const void* pointer, u64 size, int right) {
  const u64 address = u64(pointer);
  u64 allowed = 0;
  for (u64 byte = address; byte < address + size; byte++) {
    for (const Region* r = state.regions; r < state.regions + state.region_count; r++)
      if (byte - r->start < r->size && r->rights[byte - r->start] & right) { allowed++; break; }
  }
  if (address % size) fail("a misaligned access");
  if (allowed < size)
    fail(right == 1 ? "a load outside the call's tensors" : "a store outside the output");
}

inline float round_to(float value, int digits, int min_exponent, float largest) {
  if (!isfinite(value) || value == 0) return value;
  const int step = (ilogbf(value) < min_exponent ? min_exponent : ilogbf(value)) - digits;
  const double rounded = ldexp(nearbyint(ldexp(double(value), -step)), step);
  return fabs(rounded) > largest ? copysignf(INFINITY, value) : float(rounded);
}

}  // namespace emulator

inline int thread_index() { return emulator::state.current % BLOCK_THREADS; }
inline int cluster_rank() { return emulator::state.current / BLOCK_THREADS; }
inline int block_index() { return emulator::state.first_block + cluster_rank(); }
inline int block_count() { return emulator::state.blocks; }

template <class T>
T& shared_memory() {
  static_assert(sizeof(T) <= SHARED_BYTES);
  return *reinterpret_cast<T*>(emulator::state.shared[cluster_rank()]);
}

template <class T>
T load(const T* address) {
  if (!emulator::self().has_waited && !emulator::state.may_load_early)
    emulator::fail("a load before the wait");
  emulator::check(address, sizeof(T), 1);
  return *address;
}
template <class T>
void store(T* address, T value) {
  if (!emulator::self().has_waited) emulator::fail("a store before the wait");
  emulator::check(address, sizeof(T), 2);
  *address = value;
}
template <class T>
void store_if(bool is_wanted, T* address, T value) { if (is_wanted) store(address, value); }
inline int load_from_l2(const int* address) { return load(address); }
template <bool, class T>
T load_once(const T* address) { return load(address); }
template <bool, class T>
void store_once(T* address, T value) { store(address, value); }
// Only older commits call this.
template <class T>
void store_streaming(T* address, T value) { store(address, value); }
inline void prefetch(const void* address) { emulator::check(address, 1, 1); }

// A copy spoils its target at once and fills it as late as it may, so that both races show.
template <class T>
void start_copy(T* to, const T* from) {
  using namespace emulator;
  load(from);
  if (u64(to) % sizeof(T)) fail("a misaligned access");
  if (self().started_copies - self().finished_copies == MAX_COPIES) fail("too many copies");
  memset(to, 0xFF, sizeof(T));
  const Copy copy{to, from, sizeof(T), self().copy_groups};
  copies[state.current][self().started_copies++ % MAX_COPIES] = copy;
}
inline void start_copy_or_clear(Words<4>* to, const Words<4>* from, bool exist) {
  if (exist) start_copy(to, from);
  else *to = {};
}
template <class T>
void start_copy_if(bool is_wanted, T* to, const T* from) { if (is_wanted) start_copy(to, from); }
inline void commit_copies() { emulator::self().copy_groups++; }
template <int PENDING>
void wait_for_copies() {
  using namespace emulator;
  for (; self().finished_copies < self().started_copies; self().finished_copies++) {
    const Copy& copy = copies[state.current][self().finished_copies % MAX_COPIES];
    if (copy.group >= self().copy_groups - PENDING) break;
    memcpy(copy.to, copy.from, copy.size);
  }
}

inline void wait_for_predecessor() { emulator::self().has_waited = true; }
inline void release_successor() {
  if (!emulator::self().has_waited) emulator::fail("a release before the wait");
}

template <int ID, int THREADS>
void sync_some() { emulator::meet(emulator::state.block[cluster_rank()][ID], THREADS); }
inline void sync_block() { sync_some<0, BLOCK_THREADS>(); }
inline bool all_in_block(bool holds) {
  emulator::self().vote = holds;
  sync_block();
  const emulator::Fiber* block = &emulator::self() - thread_index();
  for (int thread = 0; thread < BLOCK_THREADS; thread++) holds &= block[thread].vote;
  sync_block();
  return holds;
}
inline void sync_warp() { emulator::meet(emulator::state.warps[emulator::state.current / 32], 32); }
inline u32 shuffle_word(u32 word, int lane) { return emulator::exchange(&word, 1)[lane % 32][0]; }
inline u32 shuffle_word_xor(u32 word, int mask) {
  return shuffle_word(word, thread_index() ^ mask);
}
inline double shuffle_xor(double value, int mask) {
  const auto lanes = emulator::exchange(reinterpret_cast<u32*>(&value), 2);
  return *reinterpret_cast<double*>(lanes[(thread_index() ^ mask) % 32]);
}
inline u32 max_in_warp(u32 word) {
  const auto lanes = emulator::exchange(&word, 1);
  for (int lane = 0; lane < 32; lane++) word = lanes[lane][0] > word ? lanes[lane][0] : word;
  return word;
}
inline bool all_in_warp(bool holds) { return !max_in_warp(!holds); }
// Its name in old commits.
inline u32 most_in_warp(u32 word) { return max_in_warp(word); }

inline u32 count_up(u32* counter) {
  const u32 old = load(counter);
  store(counter, old + 1);
  return old;
}
// Blocks run one after another here, so a count that is not reached never will be.
inline void wait_for_count(const u32* counter, u32 count) {
  if (load(counter) < count) emulator::fail("a wait for a block that has not started");
}

struct Mailbox {
  int missing;

  void open(int expected_floats) {
    if (thread_index() == 0) missing = expected_floats;
    emulator::self().cluster_phase = emulator::arrive(emulator::state.cluster, emulator::FIBERS);
  }
  void wait_for_others() {
    emulator::wait(emulator::state.cluster, emulator::self().cluster_phase);
  }

  void send(int rank, float& place, float value) {
    if (u32(rank) >= CLUSTER_BLOCKS) emulator::fail("a block outside the cluster");
    const i64 distance = emulator::state.shared[rank] - emulator::state.shared[cluster_rank()];
    (&place)[distance / 4] = value;
    if ((&missing)[distance / 4]-- <= 0) emulator::fail("more mail than expected");
    emulator::state.idle_turns = 0;
  }
  void send(int rank, Vector<float, 4>& place, Vector<float, 4> values) {
    for (int i = 0; i < 4; i++) send(rank, place[i], values[i]);
  }
  void receive() { while (missing) emulator::yield(); }
};

inline int leading_zeros(u32 word) { return word ? __builtin_clz(word) : 32; }
inline int count_ones(u32 word) { return __builtin_popcount(word); }
inline u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
inline float float_from(u32 bits) { return __builtin_bit_cast(float, bits); }
inline double inverse(double value) { return 1 / value; }
inline double inverse_sqrt(double value) { return 1 / sqrt(value); }
inline float inverse(float value) { return 1 / value; }
inline float inverse_sqrt(float value) { return 1 / sqrtf(value); }
inline float fast_exp2(float value) { return exp2f(value); }
inline float fast_reciprocal(float value) { return 1 / value; }
inline float fast_cos(float angle) { return fabsf(angle) > 3.1416f ? NAN : cosf(angle); }
inline float fast_sin(float angle) { return fabsf(angle) > 3.1416f ? NAN : sinf(angle); }
inline float saturate(float value, float limit) {
  return value > limit ? limit : value < -limit ? -limit : value;
}

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 word = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const u8 byte = (u64(high) << 32 | low) >> 8 * (selector & 7);
    word |= u32(selector & 8 ? 255 * (byte >> 7) : byte) << 8 * i;
  }
  return word;
}

// Shifted into fp32's fields, an fp16 number is 2^112 times too small.
inline float to_float(Half value) {
  const u32 size = (value.bits & 0x7FFF) << 13;
  const float wide =
      size >= 0x7C00 << 13 ? float_from(size | 0x7F800000) : float_from(size) * 0x1p112f;
  return value.bits >> 15 ? -wide : wide;
}
inline u32 narrow(Half, float value) {
  const float size = fabsf(emulator::round_to(value, 10, -14, 65504));
  const u32 bits = isnan(size) ? 0x7FFF : isinf(size) ? 0x7C00 : bits_of(size * 0x1p-112f) >> 13;
  return bits | bits_of(value) >> 31 << 15;
}
inline u32 narrow(BFloat, float value) {
  return isnan(value) ? 0x7FFF : bits_of(emulator::round_to(value, 7, -126, 0x1.FEp127f)) >> 16;
}
template <class T>
u32 pack(T type, float low, float high) { return narrow(type, low) | narrow(type, high) << 16; }

inline u32 pack_finite(Half type, float low, float high) {
  return pack(type, saturate(low, 65504), saturate(high, 65504));
}
inline u32 pack_finite(BFloat type, float low, float high) {
  return pack(type, saturate(low, 0x1.FEp127f), saturate(high, 0x1.FEp127f));
}

inline float half_in(u32 word, int which) { return to_float(Half{u16(word >> 16 * which)}); }

inline u32 multiply_add_halves(u32 a, u32 b, u32 c) {
  const auto each = [&](int i) { return fmaf(half_in(a, i), half_in(b, i), half_in(c, i)); };
  return pack(Half{}, each(0), each(1));
}

template <class T>
void multiply(T, float* sums, u32 upper, u32 lower, u32 b) {
  const u32 words[] = {upper, lower, b};
  const auto lanes = emulator::exchange(words, 3);
  const auto number = [](u32 word, int which) -> double {
    return __is_same(T, Half) ? half_in(word, which) : float_from(word >> 16 * which << 16);
  };
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int i = 0; i < 4; i++) {
    double sum = sums[i];
    for (int k = 0; k < 8; k++)
      sum += number(lanes[4 * g + k / 2][i / 2], k % 2) *
             number(lanes[4 * (2 * t + i % 2) + k / 2][2], k % 2);
    sums[i] = sum;
  }
}
inline void multiply(double* sums, double a, double b) {
  const double own[] = {a, b};
  const auto lanes = reinterpret_cast<double (*)[2]>(emulator::exchange((const u32*)own, 4));
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int i = 0; i < 8; i++)
    sums[i / 4] = fma(lanes[4 * g + i % 4][0], lanes[8 * t + i][1], sums[i / 4]);
}
inline void multiply(double* sums, double upper, double lower, double b) {
  multiply(sums, upper, b), multiply(sums + 2, lower, b);
}
inline void multiply(Half type, float* sums, Words<4> a, Words<2> b) {
  multiply(type, sums, a[0], a[1], b[0]);
  multiply(type, sums, a[2], a[3], b[1]);
}
