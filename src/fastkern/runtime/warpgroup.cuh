// Hopper's matrix products, which four warps take together from shared memory, and its bulk copies.
// Other GPUs get the same results, slowly. Like hardware.cuh, this has a stand-in for the CPU.
#pragma once
#include <hardware.cuh>

INLINE u32 shared_address(const void* place) { return __cvta_generic_to_shared(place); }

// Where 16 bytes of a 64-byte row are kept, so that any 8 rows in a run meet all banks.
template <class T>
INLINE T* swizzled(T* place) {
  const u32 address = shared_address(place);
  return static_cast<T*>(__cvta_shared_to_generic(address ^ (address >> 3 & 0x30)));
}

// These describe rows of 16 numbers to a product. Adding 1 moves the start by 16 bytes.
// Here each half of 8 rows is 128 contiguous bytes.
INLINE u64 describe_blocks(const void* start, int to_second_half, int to_next_8_rows) {
  const u32 low = shared_address(start) / 16 % 0x4000 | to_second_half / 16 << 16;
  return u64(to_next_8_rows / 16) << 32 | low;
}
// Here 8 rows are 64 bytes apart and `swizzled`. They may start at any row.
INLINE u64 describe_swizzled(const void* start, int to_next_8_rows) {
  return describe_blocks(start, 16, to_next_8_rows) | 2ull << 62;
}
// Here rows are 128 bytes apart, and row n has its i-th 16 bytes in place i ^ n % 8. They start at
// a multiple of 1024 bytes.
INLINE u64 describe_lines(const void* start) { return describe_blocks(start, 16, 1024) | 1ull << 62; }

#if ARCH == 90

// A thread's own writes to shared memory reach products and bulk copies by this and a barrier.
INLINE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// For all but this warp's latest PENDING groups.
template <int PENDING>
INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a sum's other uses in among the products.
INLINE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
INLINE void pin(u32& operand) { asm volatile("" : "+r"(operand)::"memory"); }

#define PLACES_8 "%2, %3, %4, %5"
#define PLACES_16 PLACES_8 ", %6, %7, %8, %9"
#define PLACES_32 PLACES_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define PLACES_64 PLACES_32 \
  ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define PLACES_96 PLACES_64 \
  ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define PLACES_128 PLACES_96 \
  ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define PLACES_160 PLACES_128 \
  ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81"
#define PLACES_192 PLACES_160 \
  ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define PLACES_256 PLACES_192 \
  ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, " \
  "%128, %129"
#define SUMS_8(s) "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
#define SUMS_16(s) SUMS_8(s), SUMS_8((s + 4))
#define SUMS_32(s) SUMS_16(s), SUMS_16((s + 8))
#define SUMS_64(s) SUMS_32(s), SUMS_32((s + 16))
#define SUMS_96(s) SUMS_64(s), SUMS_32((s + 32))
#define SUMS_128(s) SUMS_64(s), SUMS_64((s + 32))
#define SUMS_160(s) SUMS_128(s), SUMS_32((s + 64))
#define SUMS_192(s) SUMS_128(s), SUMS_64((s + 64))
#define SUMS_256(s) SUMS_128(s), SUMS_128((s + 64))

// Starts 64xN `sums` += a bᵀ. Warp w has rows 16w to 16w + 15, as N / 8 fragments of `multiply`.
// The descriptions pose as outputs, so that they are operands 0 and 1 for every N.
#define START_PRODUCT(Type, type, N)                                                     \
  INLINE void start_product(Type, float (&sums)[N / 2], u64 a, u64 b) {                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type         \
                 " {" PLACES_##N "}, %0, %1, 1, 1, 1, 0, 0;"                             \
                 : "+l"(a), "+l"(b), SUMS_##N(sums));                                    \
  }
#define START_PRODUCTS(N) START_PRODUCT(Half, "f16", N) START_PRODUCT(BFloat, "bf16", N)
START_PRODUCTS(16) START_PRODUCTS(32) START_PRODUCTS(64) START_PRODUCTS(96)
START_PRODUCTS(128) START_PRODUCTS(160) START_PRODUCTS(192) START_PRODUCTS(256)

// The same in fp16 for any N that 8 divides, with `a` in registers as `multiply` takes it and `b`
// from `describe_lines`. Only Hopper has it.
#define START_FROM_REGISTERS(size, a_places)                                                   \
  if constexpr (N >= size) {                                                                   \
    u32 unused;                                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #size "k16.f32.f16.f16 {" PLACES_##size   \
                 "}, {" a_places "}, %0, 1, 1, 1, 0;"                                          \
                 : "+l"(b), "=r"(unused), SUMS_##size(sums)                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                \
    if constexpr (N > size) start_product<N - size>(sums + size / 2, a, b + 8 * size);         \
  } else
template <int N>
INLINE void start_product(float* sums, Words<4> a, u64 b) {
  START_FROM_REGISTERS(256, "%130, %131, %132, %133")
  START_FROM_REGISTERS(192, "%98, %99, %100, %101")
  START_FROM_REGISTERS(160, "%82, %83, %84, %85")
  START_FROM_REGISTERS(128, "%66, %67, %68, %69")
  START_FROM_REGISTERS(96, "%50, %51, %52, %53")
  START_FROM_REGISTERS(64, "%34, %35, %36, %37")
  START_FROM_REGISTERS(32, "%18, %19, %20, %21")
  START_FROM_REGISTERS(16, "%10, %11, %12, %13")
  START_FROM_REGISTERS(8, "%6, %7, %8, %9") {}
}

// Counts whole warps in shared memory, modulo COUNT. One lane gets the old count, and the others 0.
template <int COUNT>
INLINE u32 count_warp(u32& counter) {
  u32 old = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, -1; @one atom.shared.inc.u32 %0, [%1], %2; }"
               : "+r"(old) : "r"(shared_address(&counter)), "n"(COUNT - 1) : "memory");
  return old;
}

// A place in shared memory that is filled again and again. All threads make each call, and a
// barrier lies between `start_copy` and `wait`.
struct Arrival {
  u64 barrier;

  // Of the last warp, which has the least else to copy.
  INLINE static bool is_leader() { return thread_index() == BLOCK_THREADS - 32; }

  INLINE void open() {
    if (is_leader())
      asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                   ::"r"(shared_address(this)) : "memory");
  }
  template <class T>
  INLINE void start_copy(T* to, const T* from) {
    if (is_leader())
      asm volatile(
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
          ::"r"(shared_address(this)), "r"(shared_address(to)), "l"(from), "n"(int(sizeof(T)))
          : "memory");
  }
  // One warp calls this instead, and no barrier need follow. Only Hopper has it.
  template <class T>
  INLINE void start_copy_by_warp(T* to, const T* from) {
    asm volatile(
        "{ .reg .pred one; elect.sync _|one, -1;"
        "@one mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
        "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        "[%1], [%2], %3, [%0]; }"
        ::"r"(shared_address(this)), "r"(shared_address(to)), "l"(from), "n"(int(sizeof(T)))
        : "memory");
  }
  // `parity` is 0 for the first copy, and then alternates.
  INLINE void wait(int parity) {
    asm volatile(
        "{ .reg .pred full; again: mbarrier.try_wait.parity.shared.b64 full, [%0], %1;"
        "@!full bra again; }" ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

#else

INLINE void publish_to_products() {}
INLINE void begin_products() {}
INLINE void commit_products() {}
template <int PENDING>
INLINE void wait_for_products() {}
INLINE void pin(float&) {}

// This lane's two numbers of 8 rows.
INLINE u32 read_fragment(u64 matrix, int rows, int half) {
  const u32 lane = thread_index() % 32, is_swizzled = matrix >> 63;
  const u32 chunk = (matrix & 0x3FFF) + half * (matrix >> 16 & 0x3FFF) +
                    rows * (matrix >> 32 & 0x3FFF) + lane / 4 * (is_swizzled ? 4 : 1);
  u32* place = static_cast<u32*>(__cvta_shared_to_generic(16 * chunk)) + lane % 4;
  return *(is_swizzled ? swizzled(place) : place);
}

template <class T, int COUNT>
INLINE void start_product(T type, float (&sums)[COUNT], u64 a, u64 b) {
  const int rows = thread_index() / 32 % 4 * 2;
  ROLLED for (int half = 0; half < 2; half++) {
    const u32 upper = read_fragment(a, rows, half), lower = read_fragment(a, rows + 1, half);
    UNROLL for (int i = 0; i < COUNT / 4; i++)
      multiply(type, sums + 4 * i, upper, lower, read_fragment(b, i, half));
  }
}

struct Arrival {
  u64 unused;

  INLINE void open() {}
  template <class T>
  INLINE void start_copy(T* to, const T* from) {
    ROLLED for (u32 i = thread_index(); i < sizeof(T) / 16; i += BLOCK_THREADS)
      reinterpret_cast<Words<4>*>(to)[i] = load(reinterpret_cast<const Words<4>*>(from) + i);
  }
  INLINE void wait(int) {}
};

#endif
