// Matrices of 64x64 numbers, in the registers of four warps and in shared memory.
//
// Lane 4g + t of warp w holds two rows, 16w + g and 8 below, and 16 columns, 8j + 2t and the next.
// Where columns are a chunk's rows, its i-th is token OWN t + i % OWN at rank i / OWN.
#pragma once
#include <fragments.cuh>

#include "sequences.cuh"

constexpr int OWN = TOKENS / 4;

// Pinned, or the compiler would keep every address that follows from it in a register of its own.
INLINE int member_index() {
  u32 index = thread_index();
  pin(index);
  return index & 127;
}
INLINE int slab() { return warp_index() & 3; }
INLINE int quad() { return lane_index() / 4; }
INLINE int in_quad() { return lane_index() & 3; }
INLINE int own_row(int half) {
  const u32 own = member_index();
  return own / 32 * 16 + own / 4 % 8 + 8 * half;
}
INLINE int own_token(int i) { return OWN * in_quad() + i; }

// A thread's first COLUMNS columns, as products take and give them.
template <int COLUMNS>
struct Floats {
  float items[2 * COLUMNS];
  INLINE float& operator()(int half, int i) { return items[i / 2 * 4 + 2 * half + i % 2]; }
};
using Sums = Floats<16>;

INLINE float number(Half, u32 word, int which) { return half_of<Half>(word, which); }
// One instruction, where `half_of` takes two.
INLINE float number(BFloat, u32 word, int which) {
  return float_from(which ? word & 0xFFFF0000 : word << 16);
}

template <int COLUMNS, class T = BFloat>
struct Rounded {
  u32 words[COLUMNS];

  // Sixteen of the matrix's columns.
  INLINE Words<4> step(int i) const {
    return {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
  }
  INLINE void set_step(int i, Words<4> step) { FOR(k, 4) words[4 * i + k] = step[k]; }
  INLINE float operator()(int half, int i) const {
    return number(T{}, words[i / 2 * 2 + half], i % 2);
  }
};
using Operand = Rounded<16>;

template <class T = BFloat, int COLUMNS>
INLINE Rounded<COLUMNS, T> rounded(const Floats<COLUMNS>& floats) {
  Rounded<COLUMNS, T> result;
  FOR(i, COLUMNS) result.words[i] = pack(T{}, floats.items[2 * i], floats.items[2 * i + 1]);
  return result;
}

// Each 8x8 block is 128 bytes, so that products can sum over either axis.
struct Tile {
  Words<4> lines[512];

  INLINE static int own_line(int step) {
    const int block = lane_index() / 8;
    return ((2 * slab() + block % 2) * 8 + 2 * step + block / 2) * 8 + lane_index() % 8;
  }
  INLINE void write(const Operand& operand) {
    FOR(step, 4) store_fragments<false>(lines + own_line(step), operand.step(step));
  }
  INLINE Operand read() const {
    Operand operand;
    FOR(step, 4) operand.set_step(step, load_fragments<false>(lines + own_line(step)));
    return operand;
  }
  INLINE BFloat& at(u32 row, u32 column) {
    return reinterpret_cast<BFloat*>(lines + (row / 8 * 8 + column / 8) * 8 + row % 8)[column % 8];
  }
  INLINE void start_copy_from(const Tile* source) {
    const int own = member_index();
    FOR(i, 4) start_copy(lines + own + 128 * i, source->lines + own + 128 * i);
  }
};

// The axis of a tile that a product sums over.
enum Axis { COLUMNS, ROWS };

template <Axis AXIS>
INLINE u64 describe(const Tile& tile, int step) {
  constexpr int ALONG = AXIS == ROWS ? 1024 : 128, ACROSS = AXIS == ROWS ? 128 : 1024;
  // From the start of shared memory and in 32 bits, which leaves one addition for each product.
  const char* start = &shared_memory<char>();
  const u64 first = describe_blocks(start, ALONG, ACROSS);
  const u32 offset = u32(reinterpret_cast<const char*>(&tile) - start) / 16 + step * (ALONG / 8);
  return first >> 32 << 32 | u32(first) + offset;
}

INLINE void pin(Sums& sums) { FOR(i, 32) pin(sums.items[i]); }
INLINE void pin(Operand& operand) { FOR(i, 16) pin(operand.words[i]); }

// Must precede products, and name their operands in registers and the sums that they add to.
template <class... Registers>
INLINE void begin(Registers&... registers) {
  (pin(registers), ...);
  begin_products();
}

// Waits for all but the latest PENDING groups, which must include those that write `sums`.
template <int PENDING, class... Results>
INLINE void finish(Results&... sums) {
  wait_for_products<PENDING>();
  (pin(sums), ...);
}

enum Mode { SET, ADD };

// The rows of `sums` are those that are left of `a`, and its columns those that are left of `b`.
template <Mode MODE, Axis A, Axis B>
INLINE void product(Sums& sums, const Tile& a, const Tile& b) {
  start_square_product<MODE, A, B>(sums.items, describe<A>(a, 0), describe<B>(b, 0));
  FOR(i, 3)
    start_square_product<ADD, A, B>(sums.items, describe<A>(a, i + 1), describe<B>(b, i + 1));
}
template <Mode MODE, Axis B>
INLINE void product(Sums& sums, const Operand& a, const Tile& b) {
  start_square_product<MODE, B>(sums.items, a.step(0), describe<B>(b, 0));
  // As a loop, this would be unrolled too late to keep `a` in registers.
  start_square_product<ADD, B>(sums.items, a.step(1), describe<B>(b, 1));
  start_square_product<ADD, B>(sums.items, a.step(2), describe<B>(b, 2));
  start_square_product<ADD, B>(sums.items, a.step(3), describe<B>(b, 3));
}

// One head's channels of a chunk's tokens. Threads read and write it transposed.
struct TokenTile {
  Words<4> lines[8 * TOKENS];

  // Calls `visit` with each line that this thread moves, its token and its first channel.
  template <class Visit>
  INLINE void for_own_lines(Visit visit) {
    const int own = member_index(), row = own / 8, channel = (own ^ row) % 8 * 8;
    const int token = row % 8 / 2 * OWN + row / 8 * 2 + row % 2;
    FOR(i, TOKENS / 16) visit(lines[own + 128 * i], token + 4 * i, channel);
  }
  template <int STRIDE>
  INLINE void start_copy_from(const BFloat* first, int left) {
    for_own_lines([&](Words<4>& line, int token, int channel) {
      const BFloat* from = first + channel + i64(token) * STRIDE;
      start_copy_or_clear(&line, reinterpret_cast<const Words<4>*>(from), token < left);
    });
  }
  template <int STRIDE>
  INLINE void copy_to(BFloat* first, int left) {
    for_own_lines([&](Words<4>& line, int token, int channel) {
      const Words<4> words = line;
      if (token < left) store_as(first + channel + i64(token) * STRIDE, words);
    });
  }

  // A row's lines are swapped about, so that eight rows of one channel fall into different banks.
  INLINE static int own_line(int step) {
    const int block = lane_index() / 8, row = lane_index() % 8;
    return (16 * step + block / 2 * 8 + row) * 8 + ((2 * slab() + block % 2) ^ row);
  }
  INLINE Rounded<OWN> read() const {
    Rounded<OWN> values;
    FOR(step, OWN / 4) values.set_step(step, load_fragments<true>(lines + own_line(step)));
    return values;
  }
  INLINE void write(const Floats<OWN>& floats) {
    const auto values = rounded(floats);
    FOR(step, OWN / 4) store_fragments<true>(lines + own_line(step), values.step(step));
  }
};
