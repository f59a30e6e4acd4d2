// Stands in for the runtime's fragments.cuh. Its products join those of warpgroup.cuh.
#pragma once
#include <warpgroup.cuh>

namespace emulator {

inline float number_of(u64 matrix, bool is_transposed, int row, int k) {
  const u16 bits = is_transposed ? half_of_row(matrix, row / 8 * 8 + k % 8, k / 8)[row % 8]
                                 : half_of_row(matrix, row, k / 8)[k % 8];
  return float_from(u32(bits) << 16);
}

// `rows` are this thread's two of `a`.
inline void start_square(float* sums, bool adds, const float (&rows)[2][16], u64 a, u64 b,
                         bool b_is_transposed) {
  auto& own = products[state.current];
  if (own.started - own.finished == MAX_PRODUCTS) fail("too many products");
  Product& product = own.items[own.started++ % MAX_PRODUCTS];
  product.sums = sums, product.a = a, product.b = b;
  product.count = 32, product.group = own.groups;
  for (int column = 0; column < 16; column++) {
    const int i = column / 2 * 4 + column % 2;
    product.terms[i] = product.terms[i + 2] = 0;
    for (int k = 0; k < 16; k++) {
      const float number = number_of(b, b_is_transposed, column_of_sum(i), k);
      product.terms[i] += rows[0][k] * number, product.terms[i + 2] += rows[1][k] * number;
    }
  }
  product.fingerprint = fingerprint(product);
  if (!adds) memset(sums, 0, 32 * sizeof(float));
}

// The row that a lane has named.
inline u16* named_row(const u32 (*lanes)[4], int lane) {
  u16* row = *reinterpret_cast<u16* const*>(lanes[lane]);
  if (u64(row) % 16) fail("a misaligned access");
  return row;
}

// Calls `visit` with each of this lane's eight numbers in shared memory, and its index.
template <bool TRANSPOSES>
void visit_fragments(const Words<4>* row, auto visit) {
  const auto lanes = exchange(reinterpret_cast<const u32*>(&row), 2);
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int i = 0; i < 8; i++) {
    const int own = 2 * t + i % 2;
    visit(named_row(lanes, i / 2 * 8 + (TRANSPOSES ? own : g))[TRANSPOSES ? g : own], i);
  }
  sync_warp();
}

}  // namespace emulator

template <bool TRANSPOSES>
Words<4> load_fragments(const Words<4>* row) {
  Words<4> words;
  u16* numbers = reinterpret_cast<u16*>(&words);
  emulator::visit_fragments<TRANSPOSES>(row, [&](u16& shared, int i) { numbers[i] = shared; });
  return words;
}
template <bool TRANSPOSES>
void store_fragments(Words<4>* row, Words<4> words) {
  const u16* numbers = reinterpret_cast<u16*>(&words);
  emulator::visit_fragments<TRANSPOSES>(row, [&](u16& shared, int i) { shared = numbers[i]; });
}

template <bool ADDS, bool A_TRANSPOSED, bool B_TRANSPOSED>
void start_square_product(float (&sums)[32], u64 a, u64 b) {
  using namespace emulator;
  float rows[2][16];
  for (int i = 0; i < 32; i++)
    rows[i / 16][i % 16] = number_of(a, A_TRANSPOSED, row_of_sum(i / 16 * 2), i % 16);
  start_square(sums, ADDS, rows, a, b, B_TRANSPOSED);
}
template <bool ADDS, bool B_TRANSPOSED>
void start_square_product(float (&sums)[32], Words<4> a, u64 b) {
  const auto quad = emulator::exchange(a.items, 4) + thread_index() % 32 / 4 * 4;
  float rows[2][16];
  for (int i = 0; i < 32; i++) {
    const int half = i / 16, k = i % 16;
    rows[half][k] = float_from(quad[k % 8 / 2][k / 8 * 2 + half] >> k % 2 * 16 << 16);
  }
  emulator::start_square(sums, ADDS, rows, b, b, B_TRANSPOSED);
}

inline void pin(u32&) {}
inline u32 add_bfloats(u32 a, u32 b) {
  const auto sum = [&](int shift) {
    return float_from(a >> shift << 16) + float_from(b >> shift << 16);
  };
  return pack(BFloat{}, sum(0), sum(16));
}
inline float fast_tanh(float value) { return tanhf(value); }
inline void accumulate(float* address, float value) { store(address, load(address) + value); }
