// The inner loop that both kernels are made of: rows of scalars times a panel of vectors.
#pragma once

#include <cstdlib>
#include <new>

#include "../runtime/storage.h"
#include "pairs.h"
#include "transposed.h"

// A panel is a matrix of WIDTH columns, stored row by row.
constexpr int PANEL_VECTORS = 2;
template <class T>
constexpr int64_t WIDTH = PANEL_VECTORS * LANES<T>;
// As many rows as keep their accumulators in registers.
constexpr int ROWS = REGISTERS == 32 ? 12 : 6;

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
void pack_panel(T* panel, const S* from, int64_t k_stride, int64_t column_stride, int64_t depth, int64_t columns,
                int64_t width = WIDTH<T>) {
  constexpr int N = LANES<T>;
  constexpr int64_t AHEAD = 16;  // rows, which lie too far apart for the processor to fetch them by itself
  bool is_transposed = k_stride == 1 && column_stride != 1;
  int64_t done = 0;
  for (; is_transposed && done < std::min(width, columns); done += N) {
    auto write = [&](int64_t k, Vector<T>(&block)[N], int64_t terms, int64_t) ALWAYS {
      T* to = panel + k * width + done;
      UNROLL for (int i = 0; i < N; i++, to += width) {
        if (i < terms) store(to, block[i]);
      }
    };
    for_each_transposed<T>(from + done * column_stride, column_stride, columns - done, depth, write);
  }
  for (int64_t k = 0; done < width && k < depth; k++, from += k_stride, panel += width) {
    int64_t c = done;
    for (; column_stride == 1 && c + N <= std::min(width, columns); c += N) {
      __builtin_prefetch(from + c + AHEAD * k_stride);
      store(panel + c, widen<T>(from + c));
    }
    for (; c < width; c += N) {
      store(panel + c, c < columns ? widen<T>(from + c * column_stride, column_stride, columns - c) : Vector<T>{});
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

// Where the sums of a loop lie, and the rows that they will be written to next, if those are worth fetching meanwhile.
template <class T>
struct Sums {
  T* data;
  int64_t pitch;
  const char* target = nullptr;
  int64_t target_pitch = 0;

  Sums(T* data, int64_t pitch = WIDTH<T>) : data(data), pitch(pitch) {}
  void fetch(const char* rows, int64_t bytes) { target = rows, target_pitch = bytes; }
  void skip(int64_t rows) { data += rows * pitch, target += rows * target_pitch; }
};

template <class T, int V, int R>
INLINE void accumulate_rows(Sums<T> sums, Scalars<T> a, const T* panel, int64_t depth, bool resume) {
  constexpr int N = LANES<T>;
  Vector<T> sum[R][V];
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) sum[r][v] = resume ? load<T>(sums.data + r * sums.pitch + v * N) : Vector<T>{};
  }
  // Fetched all at once, the target's rows would hold up the panel's.
  for (int64_t part = sums.target ? ceil_div(depth, R) : depth; depth > 0; depth -= part) {
    if (sums.target) {
      UNROLL for (int v = 0; v < V; v++) __builtin_prefetch(sums.target + v * VECTOR_BYTES, 1, 2);
      sums.target += sums.target_pitch;
    }
#pragma GCC unroll 2
    for (int64_t left = std::min(part, depth); left > 0; left--, a.data += a.k_stride, panel += V * N) {
      UNROLL for (int r = 0; r < R; r++) {
        auto scalar = splat(a.data[r * a.row_stride]);
        UNROLL for (int v = 0; v < V; v++) sum[r][v] = fused(scalar, load<T>(panel + v * N), sum[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) store(sums.data + r * sums.pitch + v * N, sum[r][v]);
  }
}

// sums[r][c] = fma(a[r][k], panel[k][c], sums[r][c]) for k ascending, from 0 unless `resume`. The panel has V vectors.
template <class T, int V = PANEL_VECTORS, int R = ROWS>
__attribute__((noinline)) void k_loop(const Sums<std::decay_t<T>>& to, const Scalars<T>& from, const T* panel,
                                      int64_t rows, int64_t depth, bool resume) {
  Sums<T> sums = to;
  Scalars<T> a = from;
  for (; rows >= R; rows -= R, sums.skip(R), a.data += R * a.row_stride) {
    accumulate_rows<T, V, R>(sums, a, panel, depth, resume);
  }
  if constexpr (R > 1) {
    if (rows > 0) k_loop<T, V, (R > 8 ? 8 : R > 4 ? 4 : R / 2)>(sums, a, panel, rows, depth, resume);
  }
}

// The second level of a long sum. `count` is a multiple of the lanes.
template <class T>
INLINE void add_to_totals(double* totals, const T* sums, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES<double>) {
    store(totals + i, load<double>(totals + i) + as_doubles(sums + i));
  }
}
