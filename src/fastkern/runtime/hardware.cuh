// Every instruction that the CUDA C++ kernels need beyond plain C++. They reach global memory and
// each other only through this file, so the tests can swap it for one that runs on a CPU.
#pragma once
#include "types.cuh"

#if CLUSTER_BLOCKS > 1
#define CLUSTER_SHAPE __cluster_dims__(CLUSTER_BLOCKS)
#else
#define CLUSTER_SHAPE
#endif
#define KERNEL extern "C" __global__ CLUSTER_SHAPE __launch_bounds__(BLOCK_THREADS, MIN_BLOCKS_PER_SM)
#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_index() { return blockIdx.x; }
INLINE int block_count() { return gridDim.x; }

template <class T>
INLINE T& shared_memory() {
  static_assert(sizeof(T) <= SHARED_BYTES, "the plan asks for too little shared memory");
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

template <class T>
INLINE T load(const T* address) { return *address; }

// Past L1, which may hold an older value until `wait_for_predecessor`.
INLINE int load_from_l2(const int* address) { return __ldcg(address); }

// Spelled out, because the compiler sometimes takes a wide store apart.
template <class T>
INLINE void store(T* address, T value) {
  const auto* words = reinterpret_cast<const u32*>(&value);
  if constexpr (sizeof(T) == 16)
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3]));
  else if constexpr (sizeof(T) == 8)
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1]));
  else
    *address = value;
}

// Of 2, 4 or 8 bytes. It takes no branch, so that a run of them overlaps.
template <class T>
INLINE void store_if(bool is_wanted, T* address, T value) {
#define STORE_IF(type, constraint, Word)                                                \
  if constexpr (sizeof(T) == sizeof(Word))                                              \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global." type " [%0], %1; }" \
                 ::"l"(address), constraint(reinterpret_cast<Word&>(value)), "r"(u32(is_wanted)));
  STORE_IF("b16", "h", u16) STORE_IF("b32", "r", u32) STORE_IF("b64", "l", u64)
}

// With STREAMS, for data too large to stay in L2: it leaves first, and so spares the rest.
template <bool STREAMS, int N>
INLINE Vector<float, N> load_once(const Vector<float, N>* address) {
  if constexpr (STREAMS && N == 4) {
    const float4 v = __ldcs(reinterpret_cast<const float4*>(address));
    return {v.x, v.y, v.z, v.w};
  } else if constexpr (STREAMS && N == 2) {
    const float2 v = __ldcs(reinterpret_cast<const float2*>(address));
    return {v.x, v.y};
  } else {
    return load(address);
  }
}
template <bool STREAMS, class T>
INLINE void store_once(T* address, T v) {
  if constexpr (STREAMS && sizeof(T) == 16)
    __stcs(reinterpret_cast<float4*>(address), reinterpret_cast<float4&>(v));
  else if constexpr (STREAMS && sizeof(T) == 8)
    __stcs(reinterpret_cast<float2*>(address), reinterpret_cast<float2&>(v));
  else store(address, v);
}

// L2 is coherent, so this may precede `wait_for_predecessor`.
INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Starts a copy of 4, 8 or 16 bytes from global to shared memory. L2 fetches the whole line.
template <class T>
INLINE void start_copy(T* to, const T* from) {
  const u32 address = __cvta_generic_to_shared(to);
  if constexpr (sizeof(T) == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(address), "l"(from),
                 "n"(int(sizeof(T))) : "memory");
}
// The same for 16 bytes. Unless they `exist`, it reads nothing and writes zeros.
INLINE void start_copy_or_clear(Words<4>* to, const Words<4>* from, bool exist) {
  const u32 address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(exist ? 16 : 0) : "memory");
}
// The same without a branch. L2 fetches only half of the line, which keeps its queues short.
template <class T>
INLINE void start_copy_if(bool is_wanted, T* to, const T* from) {
  const u32 address = __cvta_generic_to_shared(to);
  if constexpr (sizeof(T) == 16)
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::64B [%0], [%1], 16; }"
        ::"r"(address), "l"(from), "r"(u32(is_wanted)) : "memory");
  else if (is_wanted) start_copy(to, from);
}
// Makes a group of the copies that this thread has started since its last group. It may be empty.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// For all but this thread's latest PENDING groups. Others see the data after a barrier.
template <int PENDING>
INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Must precede a kernel's first load or store: it may have started before its turn.
INLINE void wait_for_predecessor() {
  if constexpr (ARCH >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}
INLINE void release_successor() {
  if constexpr (ARCH >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

INLINE void sync_block() { __syncthreads(); }
// The same barrier, which also tells whether `holds` is true in every thread.
INLINE bool all_in_block(bool holds) { return __syncthreads_and(holds); }
// A barrier for THREADS threads, whole warps, that may reach it from different places. ID > 0.
template <int ID, int THREADS>
INLINE void sync_some() {
  asm volatile("bar.sync %0, %1;" ::"n"(ID), "n"(THREADS) : "memory");
}
INLINE void sync_warp() { __syncwarp(); }
INLINE bool all_in_warp(bool holds) { return __all_sync(~0u, holds); }
INLINE u32 shuffle_word(u32 word, int lane) { return __shfl_sync(~0u, word, lane); }
INLINE u32 shuffle_word_xor(u32 word, int mask) { return __shfl_xor_sync(~0u, word, mask); }
INLINE u32 max_in_warp(u32 word) { return __reduce_max_sync(~0u, word); }

// Adds one to a counter that blocks share, and returns its old value. A thread that then sees the
// new value in `wait_for_count` also sees every store that this one made or saw before.
INLINE u32 count_up(u32* counter) {
  __threadfence();
  return atomicAdd(counter, 1);
}
// Only for work that running blocks have begun: the others may not start until this one ends.
INLINE void wait_for_count(const u32* counter, u32 count) {
  u32 seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < count);
}

#if CLUSTER_BLOCKS > 1
// Lets a cluster's blocks write to each other's shared memory, without a barrier's costly fence.
// Every thread calls `open` and later `wait_for_others`; only then may it send.
struct Mailbox {
  u64 barrier;

  INLINE static u32 address(const void* variable) { return __cvta_generic_to_shared(variable); }

  INLINE void open(int expected_floats) {
    if (thread_index() == 0)
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(this)),
          "r"(4 * expected_floats) : "memory");
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
  INLINE void wait_for_others() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  INLINE void send(int rank, float& place, float value) {
    asm volatile(
        "{ .reg .b32 to, box; mapa.shared::cluster.u32 to, %0, %2;"
        "mapa.shared::cluster.u32 box, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %3, [box]; }"
        ::"r"(address(&place)), "r"(address(this)), "r"(rank), "f"(value) : "memory");
  }
  INLINE void send(int rank, Vector<float, 4>& place, Vector<float, 4> v) {
    asm volatile(
        "{ .reg .b32 to, box; mapa.shared::cluster.u32 to, %0, %2;"
        "mapa.shared::cluster.u32 box, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6},"
        "[box]; }" ::"r"(address(&place)), "r"(address(this)), "r"(rank), "f"(v[0]), "f"(v[1]),
        "f"(v[2]), "f"(v[3]) : "memory");
  }
  INLINE void receive() {
    asm volatile(
        "{ .reg .pred full; again: mbarrier.try_wait.parity.shared.b64 full, [%0], 0;"
        "@!full bra again; }" ::"r"(address(this)) : "memory");
  }
};
#else
// For a block on its own. All its threads must call `receive`.
struct Mailbox {
  INLINE void open(int) {}
  INLINE void wait_for_others() { sync_block(); }
  template <class T>
  INLINE void send(int, T& place, T value) { place = value; }
  INLINE void receive() { sync_block(); }
};
#endif

INLINE int leading_zeros(u32 word) { return __clz(word); }
INLINE int count_ones(u32 word) { return __popc(word); }
INLINE u32 bits_of(float value) { return __float_as_uint(value); }
INLINE float float_from(u32 bits) { return __uint_as_float(bits); }

INLINE double inverse(double value) { return __drcp_rn(value); }
INLINE double inverse_sqrt(double value) { return rsqrt(value); }
INLINE float inverse(float value) { return __fdividef(1, value); }
INLINE float inverse_sqrt(float value) { return rsqrtf(value); }
// One instruction each, within 2 ULP. Subnormal numbers count as zero.
INLINE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
INLINE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
// Within 5e-7 for angles in [-π, π].
INLINE float fast_cos(float angle) { return __cosf(angle); }
INLINE float fast_sin(float angle) { return __sinf(angle); }
INLINE double shuffle_xor(double value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Clamps to +-limit, and keeps NaN.
INLINE float saturate(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(value) : "f"(limit), "f"(-limit));
  return value;
}

// Each nibble of `selector` picks a byte of {high, low}; with bit 3 set, that byte's sign.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

INLINE float to_float(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Two numbers rounded to nearest, ties to even, in one word. The finite form saturates.
#define PACK(name, Type, instruction)                                      \
  INLINE u32 name(Type, float low, float high) {                           \
    u32 word;                                                              \
    asm(instruction " %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));    \
    return word;                                                           \
  }
PACK(pack, Half, "cvt.rn.f16x2.f32")
PACK(pack, BFloat, "cvt.rn.bf16x2.f32")
PACK(pack_finite, Half, "cvt.rn.satfinite.f16x2.f32")
PACK(pack_finite, BFloat, "cvt.rn.satfinite.bf16x2.f32")

INLINE u32 multiply_add_halves(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// A warp's 16x8 `sums` += a b, for a of 16x8 or 16x16, in the fragments of the PTX manual. Lane
// 4g + t holds columns 2t and 2t + 1 of rows g and g + 8 of `sums` and `a`, and b by its transpose.
#define MULTIPLY_8(Type, type)                                                         \
  INLINE void multiply(Type, float* sums, u32 upper, u32 lower, u32 b) {               \
    asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 "                  \
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                   \
        : "r"(upper), "r"(lower), "r"(b));                                             \
  }
MULTIPLY_8(Half, "f16")
MULTIPLY_8(BFloat, "bf16")

// The same for 8x8 `sums`. Lane 4g + t holds column t of row g of `a` and of b's transpose.
INLINE void multiply(double* sums, double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(sums[0]), "+d"(sums[1]) : "d"(a), "d"(b));
}

// Two of those with one b, which are one instruction from sm_90 on.
INLINE void multiply(double* sums, double upper, double lower, double b) {
  if constexpr (ARCH >= 90)
    asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
                 : "d"(upper), "d"(lower), "d"(b));
  else multiply(sums, upper, b), multiply(sums + 2, lower, b);
}

INLINE void multiply(Half, float* sums, Words<4> a, Words<2> b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
