// Tensors as they lie in memory, and their conversion to and from the type that is computed in.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "intrinsics.h"
#include "simd.h"

// In the order of DTYPES in cpp.py.
enum Dtype : int64_t { FLOAT32, FLOAT64, BFLOAT16, FLOAT16, BOOL, INT32, INT64, UINT8 };

// A library is built for some dtypes only, and BUILT_FOR has a bit for each. cpp.py gives it no call with another.
constexpr bool is_built(Dtype dtype) { return BUILT_FOR >> dtype & 1; }
// The type that the library computes in.
using Wide = std::conditional_t<is_built(FLOAT64), double, float>;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
// Read as an additive mask: 0 where it is set, and -inf elsewhere.
struct Bool {
  uint8_t set;
};

// Four dimensions, with strides in elements. An absent tensor has no data.
struct Tensor {
  char* data;
  Dtype dtype;
  int64_t size[4], stride[4];

  template <class S>
  S* at(int64_t i, int64_t j, int64_t row = 0, int64_t column = 0) const {
    return reinterpret_cast<S*>(data) + i * stride[0] + j * stride[1] + row * stride[2] + column * stride[3];
  }
};

// All of `threads`, or one for less than two `shares` of work. After a team of any other size, OpenMP would end its idle
// threads, and start new ones for the next kernel.
inline int64_t team_for(int64_t shares, int64_t threads) { return shares > 1 ? threads : 1; }

// Calls body with a value of the type that `dtype` names. T is the type that is computed in.
template <class T, class Body>
INLINE void with_storage(Dtype dtype, Body body) {
  if constexpr (std::is_same_v<T, double>) {
    if (dtype == FLOAT64) return body(double{});
  } else {
    if constexpr (is_built(BFLOAT16)) {
      if (dtype == BFLOAT16) return body(BFloat16{});
    }
    if constexpr (is_built(FLOAT16)) {
      if (dtype == FLOAT16) return body(Float16{});
    }
  }
  body(float{});
}

template <class T, class S>
INLINE Vector<T> widen(const S* from) {
  constexpr int N = LANES<T>;
  if constexpr (std::is_floating_point_v<S>) {
    return __builtin_convertvector(load<S, N>(from), Vector<T>);
  } else if constexpr (std::is_same_v<S, Bool>) {
    auto bytes = load<uint8_t, N>(from);
    auto as_mask = [](auto set) { return set != 0 ? Vector<T>{} : splat<T>(-INFINITY); };
#if defined(__AVX512F__)  // GCC would widen a generic vector a lane at a time
    if constexpr (N == 16) return as_mask(Vector<int32_t>(_mm512_cvtepu8_epi32(bits_as<__m128i>(bytes))));
#elif defined(__AVX2__)
    if constexpr (N == 8) return as_mask(Vector<int32_t>(_mm256_cvtepu8_epi32(__m128i{bits_as<long long>(bytes)})));
#endif
    return as_mask(__builtin_convertvector(__builtin_convertvector(bytes, Vector<int32_t, N>), Vector<T>));
  } else {
#if defined(__AVX512F__)
    auto bits = bits_as<Vector<uint32_t>>(_mm512_cvtepu16_epi32(bits_as<__m256i>(load<uint16_t, N>(from))));
#elif defined(__AVX2__)
    auto bits = bits_as<Vector<uint32_t>>(_mm256_cvtepu16_epi32(bits_as<__m128i>(load<uint16_t, N>(from))));
#else
    auto bits = __builtin_convertvector(load<uint16_t, N>(from), Vector<uint32_t>);
#endif
    if constexpr (std::is_same_v<S, BFloat16>) return bits_as<Vector<T>>(bits << 16);
    auto magnitude = bits & 0x7fff;
    auto normal = (magnitude << 13) + (112u << 23);
    auto subnormal = bits_as<Vector<uint32_t>>(bits_as<Vector<T>>(normal + (1u << 23)) - 0x1p-14f);
    auto value = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal + (112u << 23);
    return bits_as<Vector<T>>(value | (bits & 0x8000) << 16);
  }
}

// The first `count` lanes from any stride. The others repeat the zero of S.
template <class T, class S>
INLINE Vector<T> widen(const S* from, int64_t stride, int64_t count) {
  if (stride == 1 && count >= LANES<T>) return widen<T>(from);
  S lanes[LANES<T>] = {};
  for (int64_t i = 0; i < std::min<int64_t>(count, LANES<T>); i++) lanes[i] = from[i * stride];
  return widen<T>(lanes);
}

// Rounds to nearest, ties to even. Every NaN becomes the same one.
template <class S, class T>
INLINE auto narrow(Vector<T> value) {
  value = value == value ? value : splat<T>(NAN);
  if constexpr (std::is_floating_point_v<S>) {
    return __builtin_convertvector(value, Vector<S, LANES<T>>);
  } else {
    auto bits = bits_as<Vector<uint32_t>>(value);
    if constexpr (std::is_same_v<S, BFloat16>) {
      bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    } else {
      auto magnitude = bits & 0x7fffffff;
      auto normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
      auto subnormal = bits_as<Vector<uint32_t>>(bits_as<Vector<T>>(magnitude) + 0.5f) & 0x7ff;
      auto too_large = magnitude > 0x7f800000 ? splat(0x7e00u) : splat(0x7c00u);
      bits = (bits >> 16 & 0x8000) | (magnitude < 113u << 23 ? subnormal : magnitude < 143u << 23 ? normal : too_large);
    }
    return __builtin_convertvector(bits, Vector<uint16_t, LANES<T>>);
  }
}

template <class T, class S>
INLINE void narrow_into(S* to, Vector<T> value, int64_t count) {
  auto lanes = narrow<S, T>(value);
  if (count >= LANES<T>) return store(to, lanes);
  std::memcpy(to, &lanes, count * sizeof(S));
}
