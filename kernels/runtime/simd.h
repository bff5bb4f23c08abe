// Vectors of the widest kind that the compiler's flags allow. Every operation acts on each lane alone and is
// correctly rounded, so the width never reaches a result.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int VECTOR_BYTES = 64, REGISTERS = 32;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr int VECTOR_BYTES = 32, REGISTERS = 16;
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int VECTOR_BYTES = 16, REGISTERS = 32;
#else
constexpr int VECTOR_BYTES = 16, REGISTERS = 16;
#endif

#define ALWAYS __attribute__((always_inline))  // for a lambda
#define INLINE inline ALWAYS
#define UNROLL _Pragma("GCC unroll 16")

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
constexpr int LANES = VECTOR_BYTES / sizeof(T);
template <class T, int N = LANES<T>>
using Vector = typename VectorOf<T, N>::type;

template <class To, class From>
INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, int N = LANES<T>>
INLINE Vector<T, N> load(const void* from) {
  Vector<T, N> value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

#if defined(__AVX512F__)
INLINE Vector<float> fused(Vector<float> a, Vector<float> b, Vector<float> c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vector<double> fused(Vector<double> a, Vector<double> b, Vector<double> c) { return _mm512_fmadd_pd(a, b, c); }
#elif defined(__AVX2__)
INLINE Vector<float> fused(Vector<float> a, Vector<float> b, Vector<float> c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vector<double> fused(Vector<double> a, Vector<double> b, Vector<double> c) { return _mm256_fmadd_pd(a, b, c); }
#elif defined(__aarch64__)
INLINE Vector<float> fused(Vector<float> a, Vector<float> b, Vector<float> c) { return vfmaq_f32(c, a, b); }
INLINE Vector<double> fused(Vector<double> a, Vector<double> b, Vector<double> c) { return vfmaq_f64(c, a, b); }
#else
INLINE Vector<float> fused(Vector<float> a, Vector<float> b, Vector<float> c) {
  for (int i = 0; i < LANES<float>; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
INLINE Vector<double> fused(Vector<double> a, Vector<double> b, Vector<double> c) {
  for (int i = 0; i < LANES<double>; i++) c[i] = __builtin_fma(a[i], b[i], c[i]);
  return c;
}
#endif

// GCC would convert a generic vector in halves.
template <class T>
INLINE Vector<double> as_doubles(const T* from) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) return _mm256_cvtps_pd(_mm_loadu_ps(from));
#endif
  return __builtin_convertvector(load<T, LANES<double>>(from), Vector<double>);
}

// Whether any bit is set.
template <class Mask>
INLINE bool any(Mask set) {
#if defined(__AVX512F__)
  if constexpr (sizeof set == 64) return _mm512_test_epi32_mask(bits_as<__m512i>(set), bits_as<__m512i>(set));
#elif defined(__AVX2__)
  if constexpr (sizeof set == 32) return !_mm256_testz_si256(bits_as<__m256i>(set), bits_as<__m256i>(set));
#endif
  bool found = false;
  for (unsigned i = 0; i < sizeof set / sizeof set[0]; i++) found |= set[i] != 0;
  return found;
}

// Runs of RUN lanes of a and b in turn, starting at lane FROM of each. Each SPAN lanes are treated as a vector.
template <int FROM, int SPAN = 64, int RUN = 1, class V, int... I>
INLINE V interleave(V a, V b, std::integer_sequence<int, I...>) {
  constexpr int N = sizeof...(I);
  constexpr int SOURCES[] = {(I / SPAN * SPAN + FROM + I % SPAN / (2 * RUN) * RUN + I % RUN + I / RUN % 2 * N)...};
#if defined(__clang__)
  return __builtin_shufflevector(a, b, SOURCES[I]...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){SOURCES[I]...});
#endif
}

template <class T>
INLINE void transpose(Vector<T> (&rows)[LANES<T>]) {
  // AVX2 needs two instructions to interleave across the halves of a register, so each half is transposed first.
  constexpr int N = LANES<T>, SPAN = sizeof(Vector<T>) == 32 && N == 8 ? N / 2 : N;
  constexpr auto lanes = std::make_integer_sequence<int, N>();
  UNROLL for (int round = 0; round < __builtin_ctz(SPAN); round++) {
    Vector<T> next[N];
    UNROLL for (int i = 0; i < N; i += 2) {
      const auto *first = rows + i / SPAN * SPAN + i % SPAN / 2, *second = first + SPAN / 2;
      next[i] = interleave<0, SPAN>(*first, *second, lanes);
      next[i + 1] = interleave<SPAN / 2, SPAN>(*first, *second, lanes);
    }
    UNROLL for (int i = 0; i < N; i++) rows[i] = next[i];
  }
  if constexpr (SPAN < N) {
    UNROLL for (int i = 0; i < SPAN; i++) {
      const auto first = rows[i], second = rows[i + SPAN];
      rows[i] = interleave<0, N, SPAN>(first, second, lanes);
      rows[i + SPAN] = interleave<SPAN, N, SPAN>(first, second, lanes);
    }
  }
}

// e^x for x <= 0, within about one unit in the last place. Results below the normal range are 0.
INLINE Vector<float> exp_negative(Vector<float> x) {
  const auto shifter = splat(0x1.8p23f);
  auto shifted = fused(x, splat(1.44269504088896341f), shifter);
  auto power = shifted - shifter;
  auto rest = fused(power, splat(-0x1.7f7d1cp-20f), fused(power, splat(-0x1.62e4p-1f), x));
  auto series = splat(1.0f / 5040);
  constexpr float TERMS[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLL for (int i = 0; i < 7; i++) series = fused(series, rest, splat(TERMS[i]));
  auto scale = bits_as<Vector<float>>((bits_as<Vector<uint32_t>>(shifted) + 127) << 23);
  return x < -87.0f ? Vector<float>{} : series * scale;
}

INLINE Vector<double> exp_negative(Vector<double> x) {
  for (int i = 0; i < LANES<double>; i++) x[i] = __builtin_exp(x[i]);
  return x;
}
