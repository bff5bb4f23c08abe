// Computes again those outputs of a long product whose anchor lies inside a segment. `out` holds the plain product.
//
// Order:    that of cpu.cpp, with the segments counted from the output's first k at which neither factor is 0.
// Free:     the blocks, the vector width and the threads.
#include "block.h"

namespace {

constexpr int64_t BLOCK_ROWS = 48, W = WIDTH<float>, N = LANES<float>;

template <class S>
bool is_zero(S value) {
  if constexpr (std::is_floating_point_v<S>) {
    return value == 0;
  } else {
    return (value.bits & 0x7fff) == 0;
  }
}

// Where in a segment each output's anchor lies, or 0 if it has none.
template <class S>
void find_phases(int64_t* phases, const Product& p, Block block) {
  int64_t K = p.a.size[3], column_firsts[W] = {};
  auto zero_in_a = [&](int64_t r, int64_t k) { return is_zero(*p.a.at<S>(0, block.batch, block.row + r, k)); };
  auto zero_in_b = [&](int64_t c, int64_t k) { return is_zero(*p.b.at<S>(0, block.batch, k, block.column + c)); };
  for (int64_t c = 0; c < block.columns; c++) {
    while (column_firsts[c] < K && zero_in_b(c, column_firsts[c])) column_firsts[c]++;
  }
  for (int64_t r = 0; r < block.rows; r++) {
    int64_t row_first = 0;
    while (row_first < K && zero_in_a(r, row_first)) row_first++;
    for (int64_t c = 0; c < block.columns; c++) {
      int64_t k = std::max(row_first, column_firsts[c]);
      while (k < K && (zero_in_a(r, k) || zero_in_b(c, k))) k++;
      phases[r * W + c] = k < K ? k % p.segment : 0;
    }
  }
}

// Writes the outputs that have `phase`, and sets their phases to 0.
template <class O>
void finish(const float* sums, int64_t* phases, int64_t phase, const Product& p, Block block) {
  Vector<float> addends[PANEL_VECTORS];
  for (int64_t r = 0; r < block.rows; r++) {
    read_addends<float>(addends, p.bias, block, block.row + r);
    for (int64_t c = 0; c < block.columns; c++) {
      if (phases[r * W + c] != phase) continue;
      O* to = p.out.at<O>(0, block.batch, block.row + r, block.column + c);
      narrow_into<float>(to, splat(sums[r * W + c] + addends[c / N][c % N]), 1);
      phases[r * W + c] = 0;
    }
  }
}

// One pass for each phase, over the rows that have it. It starts at k = 0, and so meets a zero times inf too.
void realign(Accumulator<float>& accumulator, const Product& p, Block block) {
  int64_t phases[BLOCK_ROWS * W] = {};
  with_storage<float>(p.a.dtype, [&](auto storage) { find_phases<decltype(storage)>(phases, p, block); });
  for (int64_t at = 0; at < block.rows * W; at++) {
    int64_t phase = phases[at], last = block.rows * W - 1;
    if (phase == 0) continue;
    while (phases[last] != phase) last--;
    Block rows = {block.batch, block.row + at / W, last / W - at / W + 1, block.column, block.columns};
    accumulator.accumulate(rows, phase, [&](const float* sums, Block part) {
      with_storage<float>(p.out.dtype, [&](auto storage) {
        finish<decltype(storage)>(sums, phases + (part.row - block.row) * W, phase, p, part);
      });
    });
  }
}

}  // namespace

// The tensors are out, a, b and bias, of one product, and none is float64. Returns false if memory ran out.
extern "C" bool run(const Tensor* t, int64_t threads, int64_t segment, int64_t) {
  Product p(t, segment);
  int64_t height = p.out.size[2], width = p.out.size[3];
  int64_t row_blocks = ceil_div(height, BLOCK_ROWS), panels = ceil_div(width, W);
  bool done = true;
#pragma omp parallel num_threads(threads) reduction(&& : done)
  {
    Accumulator<float> accumulator(p, BLOCK_ROWS, W);
    done = accumulator.has_memory();
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < p.out.size[1] * row_blocks * panels; task++) {
      int64_t batch = task / (row_blocks * panels), row = task / panels % row_blocks * BLOCK_ROWS, column = task % panels * W;
      if (done) realign(accumulator, p, {batch, row, std::min(BLOCK_ROWS, height - row), column, std::min(W, width - column)});
    }
  }
  return done;
}
