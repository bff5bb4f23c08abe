// out[i][m][n] = bias[i][m][n] + sum over k of a[i][m][k] * b[i][k][n]
//
// Order:    one accumulator per output; one fused multiply-add for each k, ascending.
// Rounding: once, to the output type, after the bias.
// Free:     the blocks below, the vector width and the threads.
#include "panel.h"

namespace {

constexpr int64_t BLOCK_ROWS = 240, BLOCK_DEPTH = 192, BLOCK_PANELS = 8;
constexpr int64_t WORK_PER_THREAD = 1 << 16;

struct Block {
  int64_t batch, row, rows, column, columns;
};

template <class T, class S>
void accumulate(T* sums, T* spare, T* panel, const Tensor& a, const Tensor& b, Block block) {
  int64_t k = 0;
  do {
    int64_t depth = std::min(BLOCK_DEPTH, a.size[3] - k);
    auto rows = as_scalars(spare, a.at<S>(0, block.batch, block.row, k), a.stride[2], a.stride[3], block.rows, depth);
    for (int64_t c = 0; c < block.columns; c += WIDTH<T>) {
      const S* columns = b.at<S>(0, block.batch, k, block.column + c);
      pack_panel(panel, columns, b.stride[2], b.stride[3], depth, block.columns - c);
      chain(sums + c * block.rows, rows, panel, block.rows, depth, k > 0);
    }
  } while ((k += BLOCK_DEPTH) < a.size[3]);
}

template <class T, class O>
void finish(const T* sums, const Tensor& out, const Tensor& bias, Block block) {
  for (int64_t r = 0; r < block.rows; r++) {
    for (int64_t c = 0; c < block.columns; c += LANES<T>) {
      int64_t lane = c % WIDTH<T>, row = block.row + r, column = block.column + c, count = block.columns - c;
      // Adding 0 where there is no bias turns -0 into the +0 that a K padded with zeros would give.
      Vector<T> addend = {};
      if (bias.data) {
        with_storage<T>(bias.dtype, [&](auto storage) {
          addend += widen<T>(bias.at<decltype(storage)>(0, block.batch, row, column), bias.stride[3], count);
        });
      }
      auto sum = load<T>(sums + (c - lane) * block.rows + r * WIDTH<T> + lane);
      narrow_into<T>(out.at<O>(0, block.batch, row, column), sum + addend, count);
    }
  }
}

template <class T>
bool multiply(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias, int64_t threads) {
  int64_t batches = out.size[1], M = out.size[2], N = out.size[3];
  threads = std::clamp<int64_t>(batches * std::max<int64_t>(M, 8) * N * a.size[3] / WORK_PER_THREAD, 1, threads);
  int64_t row_blocks = ceil_div(M, BLOCK_ROWS), rows = std::min(M, ceil_div(ceil_div(M, row_blocks), ROWS) * ROWS);
  // With few rows, time goes into reading b: follow each of its columns to the end before taking the next.
  int64_t panels = M <= ROWS && b.stride[2] == 1 ? 1 : BLOCK_PANELS;
  while (panels > 1 && batches * row_blocks * ceil_div(N, panels * WIDTH<T>) < 4 * threads) panels /= 2;
  int64_t columns = panels * WIDTH<T>, column_blocks = ceil_div(N, columns);
  row_blocks = ceil_div(M, rows);

  bool done = true;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(&& : done)
  {
    Scratch<T> scratch(BLOCK_DEPTH * WIDTH<T> + rows * (BLOCK_DEPTH + columns));
    done = scratch.data != nullptr;
#pragma omp for schedule(static) nowait
    for (int64_t task = 0; task < batches * row_blocks * column_blocks; task++) {
      if (!done) continue;
      T *panel = scratch.data, *spare = panel + BLOCK_DEPTH * WIDTH<T>, *sums = spare + rows * BLOCK_DEPTH;
      int64_t row = task % row_blocks * rows, column = task / row_blocks % column_blocks * columns;
      Block block = {task / (row_blocks * column_blocks), row, std::min(rows, M - row), column,
                     std::min(columns, N - column)};
      with_storage<T>(a.dtype, [&](auto in) { accumulate<T, decltype(in)>(sums, spare, panel, a, b, block); });
      with_storage<T>(out.dtype, [&](auto result) { finish<T, decltype(result)>(sums, out, bias, block); });
    }
  }
  return done;
}

}  // namespace

// The tensors are out, a, b and bias. Returns false if memory ran out.
extern "C" bool matmul(const Tensor* tensors, int64_t threads) {
  auto run = tensors[1].dtype == FLOAT64 ? multiply<double> : multiply<float>;
  return run(tensors[0], tensors[1], tensors[2], tensors[3], threads);
}
