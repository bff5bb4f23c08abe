// What Inductor's kernels call on ATen's vectors. It follows simd.h.
#pragma once

#include <type_traits>

// Older Clangs take Inductor's flags as a wish to keep floating-point exceptions, and then crash on AVX-512 comparisons
// of vectors that are not one register wide. No value depends on the exceptions.
#if defined(__AVX512F__) && defined(__clang__) && __clang_major__ >= 12 && __clang_major__ < 19
#pragma clang fp exceptions(ignore)
#endif

namespace bi_compile {

using ::bits_as;

// `function` of scalars of type T, or of ATen's vectors of them.
template <class T, class Function, class X, class... Others>
INLINE auto apply(Function function, X x, Others... others) {
  if constexpr (!std::is_class_v<X>) {
    return T(function(Vector<T, 1>{T(x)}, Vector<T, 1>{T(others)}...)[0]);
  } else {
    constexpr int N = X::size() < LANES<T> ? X::size() : LANES<T>;
    T results[X::size()];
    UNROLL for (int start = 0; start < X::size(); start += N) {
      auto part = [start](auto whole) {
        T lanes[X::size()];
        whole.store(lanes);
        return load<T, N>(lanes + start);
      };
      store(results + start, function(part(x), part(others)...));
    }
    return X::loadu(results);
  }
}

// ATen's own two below go through memory a lane at a time, which takes most of the time of a short row's exact sum.

template <class Doubles, class X>
INLINE Doubles widened(X x) {
  float lanes[X::size()];
  double results[X::size()];
  x.store(lanes);
  if constexpr (X::size() % LANES<float> == 0) {
    UNROLL for (int i = 0; i < X::size(); i += LANES<double>) store(results + i, as_doubles(lanes + i));
  } else {
    for (int i = 0; i < X::size(); i++) results[i] = lanes[i];
  }
  return Doubles::loadu(results);
}

// `combine` of all lanes, in an order of its own. That is free in every reduction that the audit lets through.
template <class One, int PARTS, class Combine, class X>
INLINE auto reduced(Combine combine, X x) {
  using T = typename One::value_type;
  constexpr int N = One::size();
  T lanes[PARTS * N];
  x.store(lanes);
  One total = One::loadu(lanes);
  UNROLL for (int part = 1; part < PARTS; part++) {
    One other = One::loadu(lanes + part * N);
    total = combine(total, other);
  }
  // Each round combines the two halves, and holds each result twice.
  UNROLL for (int round = 0; round < __builtin_ctz(N); round++) {
    T halves[2][N];
    total.store(lanes);
    store(halves[0], interleave<0>(load<T, N>(lanes), load<T, N>(lanes), std::make_integer_sequence<int, N>()));
    store(halves[1], interleave<N / 2>(load<T, N>(lanes), load<T, N>(lanes), std::make_integer_sequence<int, N>()));
    One lower = One::loadu(halves[0]), upper = One::loadu(halves[1]);
    total = combine(lower, upper);
  }
  total.store(lanes);
  return lanes[0];
}

}  // namespace bi_compile
