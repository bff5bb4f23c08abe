// out[i][m][n] = bias[i][m][n] + sum over k of a[i][m][k] * b[i][k][n]
//
// Order:    in each segment of K, one accumulator per output and one fused multiply-add for each k, ascending. The
//           segments' sums are added in order in float64, and their total is rounded to the accumulator's type.
// Rounding: once, to the output type, after the bias.
// Free:     the blocks below, the vector width and the threads.
#include "block.h"

namespace {

// A product that is half a step deep has room for twice the columns.
constexpr int64_t BLOCK_ROWS = 171 * GROUP_ROWS, BLOCK_COLUMNS = 128, MOST_COLUMNS = 2 * BLOCK_COLUMNS;
// Columns that are not packed need not fill a panel, and so are shared out more evenly.
constexpr int64_t LEAST_STREAMED = 16;
constexpr int64_t WORK_PER_THREAD = 1 << 16;

template <class T, class O>
void finish(const T* sums, int64_t pitch, Vector<T>* addends, const Product& p, const Block& block) {
  for (int64_t r = 0, columns = block.columns; r < block.rows; r++, sums += pitch) {
    if (p.bias.stride[2] != 0) read_addends<T>(addends, p.bias, block, block.row + r);
    O* row = p.out.at<O>(0, block.batch, block.row + r, block.column);
    auto write = [&](uint64_t c, int64_t count) ALWAYS {
      narrow_into<T>(row + c, load<T>(sums + c) + addends[c / LANES<T>], count);
    };
    int64_t c = 0;
    for (; c + LANES<T> <= columns; c += LANES<T>) write(c, LANES<T>);
    if (c < columns) write(c, columns - c);
  }
}

// The outputs are numbered block by block. Calls body with the groups of rows that begin from `at` to `end`, so equal
// ranges are equal work, whatever the number of blocks.
template <class Body>
void for_each_block(int64_t M, int64_t N, int64_t block_columns, int64_t at, int64_t end, Body body) {
  while (at < end) {
    int64_t batch = at / (M * N), top = at / N % M / BLOCK_ROWS * BLOCK_ROWS, rows = std::min(BLOCK_ROWS, M - top);
    int64_t left = (at - (batch * M + top) * N) / (rows * block_columns) * block_columns;
    int64_t columns = std::min(block_columns, N - left), start = (batch * M + top) * N + left * rows;
    auto row_at = [&](int64_t to) { return std::min(ceil_div(to - start, columns * GROUP_ROWS) * GROUP_ROWS, rows); };
    if (row_at(at) < row_at(end)) body(Block{batch, top + row_at(at), row_at(end) - row_at(at), left, columns});
    at = start + rows * columns;
  }
}

template <class T>
bool multiply_some(const Product& p, int64_t columns, int64_t at, int64_t end) {
  int64_t M = p.out.size[2], N = p.out.size[3];
  Accumulator<T> accumulator(p, std::min(M, BLOCK_ROWS), columns);
  if (!accumulator.has_memory()) return false;
  for_each_block(M, N, columns, at, end, [&](const Block& block) {
    Vector<T> addends[MOST_COLUMNS / LANES<T>];
    read_addends<T>(addends, p.bias, block, block.row);
    accumulator.accumulate(block, p.segment, [&](const T* sums, const Block& part) {
      auto write = [&](auto result) { finish<T, decltype(result)>(sums, columns, addends, p, part); };
      with_storage<T>(p.out.dtype, write);
    });
  });
  return true;
}

// The threads share out the outputs of all products, which have one `a`.
template <class T>
bool multiply(const Tensor* tensors, int64_t count, int64_t segment, int64_t team) {
  int64_t batches = tensors->size[1], M = tensors->size[2], N = 0, K = tensors[1].size[3], least = LEAST_STREAMED;
  for (const Tensor* each = tensors; each < tensors + 4 * count; each += 4) {
    N += each->size[3];
    if (!Product(each, segment).streams() || WIDTH<T> < least) least = WIDTH<T>;
  }
  int64_t threads = std::clamp<int64_t>(batches * std::max<int64_t>(M, 8) * N * K / WORK_PER_THREAD, 1, team);
  int64_t columns = K <= STEP_DEPTH / 2 ? MOST_COLUMNS : BLOCK_COLUMNS;
  // Threads that share a block each pack its columns, which only many rows repay.
  while (columns > least && batches * ceil_div(M, 2 * GROUP_ROWS) * ceil_div(N, columns) < 4 * threads) columns /= 2;

  bool done = true;
#pragma omp parallel for num_threads(team_for(threads, team)) if (threads > 1) reduction(&& : done) schedule(static)
  for (int64_t thread = 0; thread < threads; thread++) {
    int64_t at = batches * M * N * thread / threads, end = batches * M * N * (thread + 1) / threads;
    for (const Tensor* each = tensors; each < tensors + 4 * count; each += 4) {
      int64_t outputs = batches * M * each->size[3], first = std::max<int64_t>(at, 0), last = std::min(end, outputs);
      if (first < last) done = done && multiply_some<T>(Product(each, segment), columns, first, last);
      at -= outputs, end -= outputs;
    }
  }
  return done;
}

}  // namespace

// The tensors are out, a, b and bias, for each of `count` products. Returns false if memory ran out.
extern "C" bool run(const Tensor* tensors, int64_t threads, int64_t segment, int64_t count) {
  return multiply<Wide>(tensors, count, segment, threads);
}
