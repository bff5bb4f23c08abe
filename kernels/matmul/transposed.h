// Reads a matrix that is dense along k, such as a linear layer's weight, as vectors of its columns.
#pragma once

#include "../runtime/storage.h"

// Calls body(k, block, terms, v) along `count` columns that are dense along k. For i < terms, block[i][c] is term k + i
// of column c in vector v. The last column fills the other lanes, but several VECTORS, which take turns, must be whole.
template <class T, int VECTORS = 1, class S, class Body>
INLINE void for_each_transposed(const S* from, int64_t stride, int64_t count, int64_t depth, Body body) {
  constexpr int N = LANES<T>, STREAMS = N < 4 ? N : 4;
  constexpr bool PAIRED = std::is_same_v<S, BFloat16>;  // two terms move as one
  constexpr int STEP = PAIRED ? 2 * N : N;
  S ends[N][STEP];  // a copy of a block that is not whole
  // The next columns are fetched from a few places at once, each read straight on, which is what memory does fastest.
  const S* ahead = from + VECTORS * N * stride;
  int64_t fetched = 0;
  for (int64_t turn = 0; turn / VECTORS * STEP < depth; turn++) {
    const int64_t k = turn / VECTORS * STEP, v = turn % VECTORS;
    const S* start = from + v * N * stride + k;
    int64_t pitch = stride;
    if (k + STEP > depth || count < N) {
      int64_t bytes = std::min<int64_t>(STEP, depth - k) * sizeof(S);
      for (int i = 0; i < N; i++) std::memcpy(ends[i], start + std::min<int64_t>(i, count - 1) * stride, bytes);
      start = ends[0], pitch = STEP;
    }
    Vector<T> block[N];
    UNROLL for (int i = 0; i < N; i++, start += pitch) {
      if constexpr (PAIRED) block[i] = load<T>(start);
      else block[i] = widen<T>(start);
      __builtin_prefetch(ahead + i % STREAMS * (VECTORS * N / STREAMS) * stride + fetched + i / STREAMS * STEP);
    }
    if ((fetched += N / STREAMS * STEP) >= depth) ahead += stride, fetched = stride == depth ? fetched - depth : 0;
    transpose<T>(block);
    if constexpr (PAIRED) {
      UNROLL for (int half = 0; half < 2; half++) {
        Vector<T> terms[N];
        UNROLL for (int i = 0; i < N; i++) {
          auto pairs = bits_as<Vector<uint32_t>>(block[(half * N + i) / 2]);
          terms[i] = bits_as<Vector<T>>(i % 2 ? pairs & 0xFFFF0000 : pairs << 16);
        }
        body(k + half * N, terms, depth - k - half * N, v);
      }
    } else {
      body(k, block, depth - k, v);
    }
  }
}
