// What the functions that printing.py writes are made of, for vectors of any width. It follows simd.h.
#pragma once

#include <cmath>
#include <type_traits>

namespace bi_compile {

template <class V>
using Lane = std::remove_reference_t<decltype(std::declval<V&>()[0])>;
template <class V>
constexpr int COUNT = sizeof(V) / sizeof(Lane<V>);
// Signed integers of the size and number of the lanes of V.
template <class V>
using Integers = Vector<std::conditional_t<sizeof(Lane<V>) == 4, int32_t, int64_t>, COUNT<V>>;

template <class T, int N, class Word>
INLINE Vector<T, N> constant(Word bits) {
  return bits_as<Vector<T, N>>(Vector<Word, N>{} + bits);
}

template <int N, class Comparison>
INLINE Vector<int32_t, N> as_mask(Comparison set) {
  return __builtin_convertvector(set, Vector<int32_t, N>);
}

template <class Mask, class V>
INLINE V choose(Mask set, V chosen, V otherwise) {
  return __builtin_convertvector(set, Integers<V>) != 0 ? chosen : otherwise;
}

template <class V>
INLINE V magnitude(V x) {
  return bits_as<V>(bits_as<Integers<V>>(x) & ~bits_as<Integers<V>>(-V{}));
}

template <class V>
INLINE V with_sign(V x, V sign) {
  return bits_as<V>(bits_as<Integers<V>>(magnitude(x)) | (bits_as<Integers<V>>(sign) & bits_as<Integers<V>>(-V{})));
}

template <class V>
INLINE V fused(V a, V b, V c) {
  if constexpr (sizeof(V) == VECTOR_BYTES) return ::fused(a, b, c);
  for (int i = 0; i < COUNT<V>; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

template <class V>
INLINE V root(V x) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm256_sqrt_ps(x);
#endif
  for (int i = 0; i < COUNT<V>; i++) x[i] = std::sqrt(x[i]);
  return x;
}

}  // namespace bi_compile
