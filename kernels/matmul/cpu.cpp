// out[i][m][n] = bias[i][m][n] + sum over k of a[i][m][k] * b[i][k][n]
//
// Order:    in each segment of K, one accumulator per output and one fused multiply-add for each k, ascending. The
//           segments' sums are added in order in float64, and their total is rounded to the accumulator's type.
// Rounding: once, to the output type, after the bias.
// Free:     the blocks below, the vector width and the threads.
#include "block.h"

namespace {

constexpr int64_t BLOCK_ROWS = 240;
constexpr int64_t WORK_PER_THREAD = 1 << 16;

template <class T, class O>
void finish(const T* sums, const Tensor& out, const Tensor& bias, Block block) {
  Vector<T> addends[BLOCK_PANELS * PANEL_VECTORS];
  for (int64_t r = 0; r < block.rows; r++, sums += WIDTH<T>) {
    if (r == 0 || bias.stride[2] != 0) read_addends<T>(addends, bias, block, block.row + r);
    O* row = out.at<O>(0, block.batch, block.row + r, block.column);
    for (uint64_t c = 0; c < uint64_t(block.columns); c += LANES<T>) {
      auto sum = load<T>(sums + (c - c % WIDTH<T>) * block.rows + c % WIDTH<T>);
      narrow_into<T>(row + c, sum + addends[c / LANES<T>], block.columns - c);
    }
  }
}

template <class T>
bool multiply(const Product& p, int64_t threads) {
  const Tensor &out = p.out, &a = p.a, &b = p.b;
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
    Accumulator<T> accumulator(p, rows, columns);
    done = accumulator.has_memory();
#pragma omp for schedule(static) nowait
    for (int64_t task = 0; task < batches * row_blocks * column_blocks; task++) {
      if (!done) continue;
      int64_t row = task / column_blocks % row_blocks * rows, column = task % column_blocks * columns;
      Block block = {task / (row_blocks * column_blocks), row, std::min(rows, M - row), column,
                     std::min(columns, N - column)};
      accumulator.accumulate(block, p.segment);
      with_storage<T>(out.dtype, [&](auto result) { finish<T, decltype(result)>(accumulator.sums, out, p.bias, block); });
    }
  }
  return done;
}

}  // namespace

// The tensors are out, a, b and bias. Returns false if memory ran out.
extern "C" bool run(const Tensor* tensors, int64_t threads, int64_t segment) {
  return multiply<Wide>(Product(tensors, segment), threads);
}
