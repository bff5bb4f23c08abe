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
      k_loop(sums + c * block.rows, rows, panel, block.rows, depth, k > 0);
    }
  } while ((k += BLOCK_DEPTH) < a.size[3]);
}

// Adding 0 where there is no bias turns -0 into the +0 that a K padded with zeros would give.
template <class T>
void read_addends(Vector<T>* addends, const Tensor& bias, Block block, int64_t row) {
  for (int64_t c = 0; c < block.columns; c += LANES<T>, addends++) {
    *addends = Vector<T>{};
    if (!bias.data) continue;
    with_storage<T>(bias.dtype, [&](auto storage) {
      auto from = bias.at<decltype(storage)>(0, block.batch, row, block.column + c);
      *addends += widen<T>(from, bias.stride[3], block.columns - c);
    });
  }
}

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
      int64_t row = task / column_blocks % row_blocks * rows, column = task % column_blocks * columns;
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
extern "C" bool run(const Tensor* tensors, int64_t threads) {
  auto typed = tensors[1].dtype == FLOAT64 ? multiply<double> : multiply<float>;
  return typed(tensors[0], tensors[1], tensors[2], tensors[3], threads);
}
