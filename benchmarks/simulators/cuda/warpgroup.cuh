// Stands in for the runtime's warpgroup.cuh. A product reads shared memory as early as it may, and
// fails if that has changed by the time it is waited for. It adds to its sums only then.
#pragma once
#include <hardware.cuh>

namespace emulator {

constexpr int MAX_PRODUCTS = 32, MAX_SUMS = 128;
constexpr u64 IN_REGISTERS = 0;
struct Product {
  float* sums;
  float terms[MAX_SUMS];
  u64 a, b, fingerprint;
  int count, group;
};
inline struct { Product items[MAX_PRODUCTS]; int started, finished, groups; } products[FIBERS];

inline u64 offset_of(const void* place) {
  return static_cast<const char*>(place) - state.shared[cluster_rank()];
}
inline u64 swizzle(u64 offset) { return offset ^ (offset >> 3 & 0x30); }

inline const u16* half_of_row(u64 matrix, int row, int half) {
  const int row_chunks = matrix >> 63 ? 4 : matrix >> 62 ? 8 : 1;
  u64 offset = 16 * ((matrix & 0x3FFF) + half * (matrix >> 16 & 0x3FFF) +
                     row / 8 * (matrix >> 32 & 0x3FFF) + row % 8 * row_chunks);
  offset ^= offset >> 3 & 16 * (row_chunks - 1);
  if (offset + 16 > SHARED_BYTES) fail("a product outside shared memory");
  return reinterpret_cast<const u16*>(state.shared[cluster_rank()] + offset);
}
inline int row_of_sum(int i) {
  return thread_index() % 128 / 32 * 16 + thread_index() % 32 / 4 + i / 2 % 2 * 8;
}
inline int column_of_sum(int i) { return i / 4 * 8 + thread_index() % 4 * 2 + i % 2; }

inline u64 fingerprint(const Product& product) {
  u64 hash = 0;
  for (int i = 0; i < product.count; i++)
    for (int word = 0; word < 4; word++) {
      const auto b = (const u64*)half_of_row(product.b, column_of_sum(i), word / 2);
      hash = hash * 31 + b[word % 2];
      if (product.a == IN_REGISTERS) continue;
      hash = hash * 31 + ((const u64*)half_of_row(product.a, row_of_sum(i), word / 2))[word % 2];
    }
  return hash;
}

// `read_a(i, half, k)` gives the k-th number in one half of sum i's row.
template <class T, class Read>
void begin_product(T, float* sums, int count, u64 a, u64 b, Read read_a) {
  auto& own = products[state.current];
  if (own.started - own.finished == MAX_PRODUCTS) fail("too many products");
  Product& product = own.items[own.started++ % MAX_PRODUCTS];
  product.sums = sums, product.a = a, product.b = b;
  product.count = count, product.group = own.groups;
  const auto number = [](u16 bits) {
    return __is_same(T, Half) ? to_float(Half{bits}) : float_from(u32(bits) << 16);
  };
  for (int i = 0; i < count; i++) {
    double total = 0;
    for (int half = 0; half < 2; half++) {
      const u16* y = half_of_row(b, column_of_sum(i), half);
      for (int k = 0; k < 8; k++) total += number(read_a(i, half, k)) * number(y[k]);
    }
    product.terms[i] = total;
  }
  product.fingerprint = fingerprint(product);
}

}  // namespace emulator

template <class T>
T* swizzled(T* place) {
  using namespace emulator;
  return reinterpret_cast<T*>(state.shared[cluster_rank()] + swizzle(offset_of(place)));
}

inline u64 describe_blocks(const void* start, int to_second_half, int to_next_8_rows) {
  const u64 offset = emulator::offset_of(start);
  if ((offset | to_second_half | to_next_8_rows) % 16) emulator::fail("a misaligned matrix");
  return u64(to_next_8_rows / 16) << 32 | to_second_half / 16 << 16 | offset / 16;
}
inline u64 describe_swizzled(const void* start, int to_next_8_rows) {
  return describe_blocks(start, 16, to_next_8_rows) | 2ull << 62;
}
inline u64 describe_lines(const void* start) {
  if (emulator::offset_of(start) % 1024) emulator::fail("a misaligned matrix");
  return describe_blocks(start, 16, 1024) | 1ull << 62;
}

inline void publish_to_products() {}
inline void begin_products() {}
template <class T>
void pin(T&) {}
inline void commit_products() { emulator::products[emulator::state.current].groups++; }

template <class T, int COUNT>
void start_product(T type, float (&sums)[COUNT], u64 a, u64 b) {
  using namespace emulator;
  begin_product(type, sums, COUNT, a, b, [&](int i, int half, int k) {
    return half_of_row(a, row_of_sum(i), half)[k];
  });
}

template <int N>
void start_product(float* sums, Words<4> a, u64 b) {
  const auto lanes = emulator::exchange(&a[0], 4) + thread_index() % 32 / 4 * 4;
  emulator::begin_product(Half{}, sums, N / 2, emulator::IN_REGISTERS, b, [&](int i, int half, int k) {
    return u16(lanes[k / 2][2 * half + i / 2 % 2] >> k % 2 * 16);
  });
}

template <int COUNT>
u32 count_warp(u32& counter) { return thread_index() % 32 ? 0 : counter++ % COUNT; }

template <int PENDING>
void wait_for_products() {
  using namespace emulator;
  for (auto& own = products[state.current]; own.finished < own.started; own.finished++) {
    const Product& product = own.items[own.finished % MAX_PRODUCTS];
    if (product.group >= own.groups - PENDING) break;
    if (product.fingerprint != fingerprint(product)) fail("a product's operand changed under it");
    for (int i = 0; i < product.count; i++) product.sums[i] += product.terms[i];
  }
  sync_warp();
}

// A copy spoils its target at once, and fills it when the first thread waits. Until then the
// target's first bytes hold its source.
struct Arrival {
  u32 target;
  u16 chunks;
  u8 phase, is_pending;

  static bool is_leader() { return thread_index() == BLOCK_THREADS - 32; }

  void open() { if (is_leader()) *this = {}; }
  template <class T>
  void start_copy(T* to, const T* from) {
    if (is_leader()) start(to, from);
  }
  template <class T>
  void start_copy_by_warp(T* to, const T* from) {
    if (thread_index() % 32 == 0) start(to, from);
  }
  template <class T>
  void start(T* to, const T* from) {
    emulator::state.idle_turns = 0;
    if (is_pending) emulator::fail("a bulk copy that nobody waited for");
    for (u64 i = 0; i < sizeof(T) / 16; i++) load(reinterpret_cast<const Words<4>*>(from) + i);
    memset(to, 0xFF, sizeof(T));
    memcpy(to, &from, sizeof from);
    target = emulator::offset_of(to), chunks = sizeof(T) / 16, is_pending = true;
  }
  void wait(int parity) {
    while (phase == parity && !is_pending) emulator::yield();
    if (phase != parity) return;
    char* to = emulator::state.shared[cluster_rank()] + target;
    memcpy(to, *reinterpret_cast<void**>(to), 16 * chunks);
    phase ^= 1, is_pending = false;
  }
};
