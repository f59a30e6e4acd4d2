// Moves fragments of bf16 matrices between registers and shared memory, and multiplies them on
// Hopper in any transposition. Like hardware.cuh, this has a stand-in for the CPU.
#pragma once
#include <warpgroup.cuh>

// Four 8x8 matrices, for which lane 8m + r names row r of matrix m. Lane 4g + t holds columns 2t
// and 2t + 1 of row g of each, or of its transpose.
template <bool TRANSPOSES>
INLINE Words<4> load_fragments(const Words<4>* row) {
  const u32 address = shared_address(row);
  Words<4> w;
  if constexpr (TRANSPOSES)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(address) : "memory");
  return w;
}
template <bool TRANSPOSES>
INLINE void store_fragments(Words<4>* row, Words<4> w) {
  const u32 address = shared_address(row);
  if constexpr (TRANSPOSES)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
                 ::"r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(address) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                 ::"r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(address) : "memory");
}

#define SQUARE_PRODUCT                                                                      \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, "  \
  "%8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, " \
  "%26, %27, %28, %29, %30, %31}, "
#define FOUR_SUMS(mode, i) mode(sums[i]), mode(sums[i + 1]), mode(sums[i + 2]), mode(sums[i + 3])
#define SQUARE_SUMS(mode)                                                                \
  FOUR_SUMS(mode, 0), FOUR_SUMS(mode, 4), FOUR_SUMS(mode, 8), FOUR_SUMS(mode, 12),       \
      FOUR_SUMS(mode, 16), FOUR_SUMS(mode, 20), FOUR_SUMS(mode, 24), FOUR_SUMS(mode, 28)

// Starts 64x64 `sums` = a bᵀ, or += if it ADDS. A transposed operand keeps its blocks of 8x8
// numbers where they are described, but each by columns.
template <bool ADDS, bool A_TRANSPOSED, bool B_TRANSPOSED>
INLINE void start_square_product(float (&sums)[32], u64 a, u64 b) {
  if constexpr (ADDS)
    asm volatile(SQUARE_PRODUCT "%32, %33, 1, 1, 1, %34, %35;" : SQUARE_SUMS("+f")
                 : "l"(a), "l"(b), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)));
  else
    asm volatile(SQUARE_PRODUCT "%32, %33, 0, 1, 1, %34, %35;" : SQUARE_SUMS("=f")
                 : "l"(a), "l"(b), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)));
}

// The same, with each warp's 16 rows of `a` in registers, as `multiply` takes them.
template <bool ADDS, bool B_TRANSPOSED>
INLINE void start_square_product(float (&sums)[32], Words<4> a, u64 b) {
  if constexpr (ADDS)
    asm volatile(SQUARE_PRODUCT "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;" : SQUARE_SUMS("+f")
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B_TRANSPOSED)));
  else
    asm volatile(SQUARE_PRODUCT "{%32, %33, %34, %35}, %36, 0, 1, 1, %37;" : SQUARE_SUMS("=f")
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B_TRANSPOSED)));
}

INLINE u32 add_bfloats(u32 a, u32 b) {
  asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Within 2^-11 of the result.
INLINE float fast_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// `*address += value` without waiting for the old value. One thread's additions keep their order.
INLINE void accumulate(float* address, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(address), "f"(value));
}
