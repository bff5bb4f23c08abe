// The inner loop that both kernels are made of: rows of scalars times a panel of vectors.
#pragma once

#include <cstdlib>
#include <new>

#include "../runtime/storage.h"
#include "pairs.h"

// A panel is a matrix of WIDTH columns, stored row by row.
constexpr int PANEL_VECTORS = 2;
template <class T>
constexpr int64_t WIDTH = PANEL_VECTORS * LANES<T>;
// As many rows as keep their accumulators in registers.
constexpr int ROWS = REGISTERS == 32 ? 12 : 6;
constexpr int64_t PAGE_BYTES = 4096;

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Aligned memory for one thread. It is null if there was none left.
template <class T>
struct Scratch {
  T* const data;
  explicit Scratch(int64_t count) : data(static_cast<T*>(std::aligned_alloc(64, ceil_div(count * sizeof(T), 64) * 64))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(data); }
};

// panel[k][c] = from[k * k_stride + c * column_stride], for k < depth and c < columns.
template <class T, class S>
void pack_panel(T* panel, const S* from, int64_t k_stride, int64_t column_stride, int64_t depth, int64_t columns) {
  constexpr int N = LANES<T>;
  for (int64_t c = 0; c < WIDTH<T>; c += N) {
    int64_t k = 0, count = std::max<int64_t>(columns - c, 0);
    if (k_stride == 1 && column_stride != 1 && count > 0) {
      const S* starts[N];
      for (int i = 0; i < N; i++) starts[i] = from + (c + std::min<int64_t>(i, count - 1)) * column_stride;
      for (; k + N <= depth; k += N) {
        Vector<T> block[N];
        UNROLL for (int i = 0; i < N; i++) block[i] = widen<T>(starts[i] + k);
        if (column_stride * sizeof(S) < PAGE_BYTES) {  // then the processor does not fetch the next panel by itself
          UNROLL for (int i = 0; i < N; i++) __builtin_prefetch(starts[i] + k + WIDTH<T> * column_stride, 0, 2);
        }
        transpose<T>(block);
        UNROLL for (int i = 0; i < N; i++) store(panel + (k + i) * WIDTH<T> + c, block[i]);
      }
    }
    for (; k < depth; k++) {
      store(panel + k * WIDTH<T> + c, widen<T>(from + k * k_stride + c * column_stride, column_stride, count));
    }
  }
}

// A matrix of the type that is computed in, with any strides.
template <class T>
struct Scalars {
  const T* data;
  int64_t row_stride, k_stride;
};

// The matrix at `from` as Scalars: itself if it has the type and is dense along k, and otherwise a copy in `spare`.
template <class T, class S>
Scalars<T> as_scalars(T* spare, const S* from, int64_t row_stride, int64_t k_stride, int64_t rows, int64_t depth) {
  if constexpr (std::is_same_v<T, S>) {
    if (k_stride == 1) return {from, row_stride, 1};
  }
  int64_t padded = ceil_div(depth, LANES<T>) * LANES<T>;
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t k = 0; k < depth; k += LANES<T>) {
      store(spare + row * padded + k, widen<T>(from + row * row_stride + k * k_stride, k_stride, depth - k));
    }
  }
  return {spare, padded, 1};
}

template <class T, int R>
void accumulate_rows(T* sums, Scalars<T> a, const T* panel, int64_t depth, bool resume) {
  Vector<T> sum[R][PANEL_VECTORS];
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
      sum[r][v] = resume ? load<T>(sums + r * WIDTH<T> + v * LANES<T>) : Vector<T>{};
    }
  }
  for (int64_t k = 0; k < depth; k++, a.data += a.k_stride, panel += WIDTH<T>) {
    UNROLL for (int r = 0; r < R; r++) {
      auto scalar = splat(a.data[r * a.row_stride]);
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sum[r][v] = fused(scalar, load<T>(panel + v * LANES<T>), sum[r][v]);
    }
  }
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) store(sums + r * WIDTH<T> + v * LANES<T>, sum[r][v]);
  }
}

// sums[r][c] = fma(a[r][k], panel[k][c], sums[r][c]) for k ascending, from 0 unless `resume`. `sums` is a panel.
template <class T, int R = ROWS>
void k_loop(T* sums, Scalars<T> a, const T* panel, int64_t rows, int64_t depth, bool resume) {
  for (; rows >= R; rows -= R, sums += R * WIDTH<T>, a.data += R * a.row_stride) {
    accumulate_rows<T, R>(sums, a, panel, depth, resume);
  }
  if constexpr (R > 1) k_loop<T, (R > 4 ? R - 4 : R / 2)>(sums, a, panel, rows, depth, resume);
}

// GCC would convert a generic vector in halves.
template <class T>
INLINE Vector<double> as_doubles(const T* from) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) return _mm256_cvtps_pd(_mm_loadu_ps(from));
#endif
  return widen<double>(from);
}

// The second level of a long sum. `count` is a multiple of the lanes.
template <class T>
INLINE void add_to_totals(double* totals, const T* sums, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES<double>) {
    store(totals + i, load<double>(totals + i) + as_doubles(sums + i));
  }
}
