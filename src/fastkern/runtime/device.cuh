// What any family's CUDA C++ kernels may call.
#pragma once
#include <hardware.cuh>

#define FOR(name, count) UNROLL for (int name = 0; name < (count); name++)

constexpr int THREADS = BLOCK_THREADS, WARPS = THREADS / 32, CLUSTER = CLUSTER_BLOCKS;

INLINE int lane_index() { return thread_index() & 31; }
INLINE int warp_index() { return u32(thread_index()) >> 5; }

// The same, in a way that shows the compiler that a warp's lanes branch together on it.
INLINE int uniform_warp_index() { return shuffle_word(warp_index(), 0); }

// CUDA's own are not constexpr, and would win over a template of the same name.
namespace fastkern {
template <class T, class U>
constexpr auto min(T a, U b) { return a < b ? a : b; }
template <class T, class U>
constexpr auto max(T a, U b) { return a > b ? a : b; }
}  // namespace fastkern
#define min fastkern::min
#define max fastkern::max

template <class T>
constexpr T cdiv(T count, int size) { return (count + size - 1) / size; }

INLINE float shuffle_xor(float value, int mask) {
  return float_from(shuffle_word_xor(bits_of(value), mask));
}

// Over each aligned group of LANES lanes. They all get the same bits.
template <int LANES, class T>
INLINE T sum_across(T value) {
  UNROLL for (int mask = 1; mask < LANES; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

INLINE float to_float(BFloat value) { return float_from(u32(value.bits) << 16); }
INLINE float to_float(float value) { return value; }

template <class T>
INLINE float half_of(u32 word, int which) { return to_float(T{u16(word >> 16 * which)}); }

template <class Access, class T>
INLINE Access load_as(const T* address) { return load(reinterpret_cast<const Access*>(address)); }
template <class Access, class T>
INLINE void store_as(T* address, Access value) { store(reinterpret_cast<Access*>(address), value); }

// N neighbours as one access moves them. The compiler would take 16-bit ones apart.
template <class T, int N, bool IN_WORDS = sizeof(T) == 2 && (N > 1)>
struct Packed : Vector<T, N> {};
template <class T, int N>
struct Packed<T, N, true> : Words<N / 2> {};

template <int N, class T>
INLINE void upcast(float* values, const Packed<T, N>& run) {
  FOR(i, N) {
    if constexpr (sizeof(T) == 4 || N == 1) values[i] = to_float(run[i]);
    else values[i] = half_of<T>(run[i / 2], i % 2);
  }
}

template <int N, class T>
INLINE void load_floats(float* values, const T* address) {
  upcast<N, T>(values, load_as<Packed<T, N>>(address));
}

template <int N, class T>
INLINE void store_floats(T* address, const float* values) {
  if constexpr (sizeof(T) == 4) {
    Vector<float, N> run;
    FOR(i, N) run[i] = values[i];
    store_as(address, run);
  } else if constexpr (N == 1) {
    store(address, T{u16(pack(T{}, values[0], 0))});
  } else {
    Words<N / 2> words;
    FOR(i, N / 2) words[i] = pack(T{}, values[2 * i], values[2 * i + 1]);
    store_as(address, words);
  }
}

// Makes `multiply` hand each lane its own two numbers of `upper` and of `lower`, in fp32.
INLINE u32 identity_fragment() {
  const int column = lane_index() / 4, first = lane_index() % 4 * 2;
  return pack(Half{}, column == first, column == first + 1);
}

// The offset at a flat index over axes that run from outermost to innermost.
template <int AXES>
INLINE i64 locate(i64 index, const i64 (&sizes)[AXES], const i64 (&strides)[AXES]) {
  i64 offset = 0;
  UNROLL for (int axis = AXES - 1; axis > 0; axis--) {
    offset += index % sizes[axis] * strides[axis];
    index /= sizes[axis];
  }
  return offset + index * strides[0];
}

// The released names.
#define least min
#define most max
#define divide_up cdiv
#define widen upcast
#define most_in_warp max_in_warp
