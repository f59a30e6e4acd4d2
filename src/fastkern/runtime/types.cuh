// The types of kernel arguments and of whole memory accesses. NVRTC has no standard headers.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

struct Half { u16 bits; };
struct BFloat { u16 bits; };

// Moves in one access, so it must be aligned to its size.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T items[N];
  constexpr T& operator[](int i) { return items[i]; }
  constexpr const T& operator[](int i) const { return items[i]; }
};

template <int N>
using Words = Vector<u32, N>;
