// One block of a product's outputs, from its operands to its rounded results.
#pragma once

#include "panel.h"

// A step packs so many terms of a block's columns of b that they stay in the L2 cache. A few rows of a at a time then
// meet them all. With 32 registers those rows take wide panels, which need fewer loads for each multiply-add.
constexpr int64_t STEP_DEPTH = 768;
constexpr int GROUP_ROWS = 6, WIDE_VECTORS = REGISTERS / 8;
// Up to so many rows, the time goes into reading b, which is then not packed.
constexpr int64_t FEW_ROWS = 8;
// The memory of a larger result is fetched before it is written.
constexpr int64_t CACHED_OUTPUTS = 1 << 16;

// The bias broadcasts. `segment` is the number of terms in one chain.
struct Product {
  Tensor out, a, b, bias;
  int64_t segment;

  Product(const Tensor* t, int64_t segment) : out(t[0]), a(t[1]), b(t[2]), bias(t[3]), segment(segment) {
    for (int dim = 0; dim < 4; dim++) bias.stride[dim] *= bias.size[dim] != 1;
  }

  bool streams() const { return out.size[2] <= FEW_ROWS && b.stride[2] == 1 && b.stride[3] != 1; }
};

// Passed by reference: a copy would have to wait until the results before it have reached the cache.
struct Block {
  int64_t batch, row, rows, column, columns;
};

// One thread's memory, for blocks of up to `rows` and `columns`. The columns are whole panels.
template <class T>
class Accumulator {
  static constexpr int64_t N = LANES<T>, WIDE = WIDE_VECTORS * N;
  static constexpr int64_t BAND = 8 * GROUP_ROWS;  // the rows of a transposed a that are copied at once
  const Product& p;
  const int64_t K = p.a.size[3];
  const int64_t step = p.streams() ? std::min(K, p.segment) : even_step(K);  // the most terms in one
  const bool is_banded = p.a.stride[2] == 1 && p.a.stride[3] != 1 && p.a.size[2] > FEW_ROWS;
  // A sum that takes one step needs no place after its group. The groups then share one, which stays in the L1 cache.
  const bool shares_sums = K <= step && !p.streams();
  const int64_t pitch;  // of the rows of sums
  Scratch<T> panels, spare, sums;
  Scratch<double> totals;

  static int64_t even_step(int64_t K) { return K ? ceil_div(K, ceil_div(K, STEP_DEPTH) * 2 * N) * 2 * N : 0; }
  static int64_t width_at(const Block& block, int64_t c) { return block.columns - c > WIDTH<T> ? WIDE : WIDTH<T>; }
  static int64_t rows_at(const Block& block, int64_t row) { return std::min<int64_t>(GROUP_ROWS, block.rows - row); }
  T* sums_of(int64_t row) const { return sums.data + (shares_sums ? 0 : row * pitch); }

  template <class Term>
  void multiply_group(const Block& block, int64_t row, const Scalars<Term>& group, int64_t depth, bool resume) {
    const Tensor& out = p.out;
    int64_t rows = rows_at(block, row), size = sizeof(T);
    with_storage<T>(out.dtype, [&](auto storage) { size = sizeof storage; });
    char* target = out.data + (block.batch * out.stride[1] + (block.row + row) * out.stride[2] + block.column) * size;
    for (int64_t c = 0; c < block.columns; c += width_at(block, c)) {
      Sums<Term> to(reinterpret_cast<Term*>(sums_of(row)) + c, pitch);
      if (out.size[2] * out.size[3] > CACHED_OUTPUTS) to.fetch(target + c * size, out.stride[2] * size);
      auto panel = reinterpret_cast<Term*>(panels.data) + c * depth;
      if (width_at(block, c) == WIDE) k_loop<Term, WIDE_VECTORS, GROUP_ROWS>(to, group, panel, rows, depth, resume);
      else k_loop<Term, PANEL_VECTORS, GROUP_ROWS>(to, group, panel, rows, depth, resume);
    }
  }

#if HAS_PAIRS
  // As `packed_step`, for operands that are dense along k. It stops at a term that is out of range, and returns the
  // number of rows that are done.
  template <class Done>
  int64_t step_in_pairs(const Block& block, int64_t k, int64_t terms, bool resume, Done done) {
    int64_t depth = ceil_div(terms, 2), padded = ceil_div(depth, N) * N;
    PairReader reader;
    for (int64_t c = 0; c < block.columns; c += width_at(block, c)) {
      auto from = p.b.at<BFloat16>(0, block.batch, k, block.column + c);
      auto panel = reinterpret_cast<Pair*>(panels.data) + c * depth;
      reader.pack(panel, width_at(block, c), from, p.b.stride[3], terms, block.columns - c);
    }
    for (int64_t row = 0; row < block.rows; row += GROUP_ROWS) {
      for (int64_t r = 0; r < rows_at(block, row); r++) {
        auto from = p.a.at<BFloat16>(0, block.batch, block.row + row + r, k);
        T* to = spare.data + r * padded;
        for (int64_t i = 0; i < depth; i += N) store(to + i, reader.read(from + 2 * i, terms - 2 * i));
      }
      if (!reader.were_all_in_range()) return row;
      multiply_group(block, row, Scalars<Pair>{reinterpret_cast<Pair*>(spare.data), padded, 1}, depth, resume);
      done(row, rows_at(block, row));
    }
    return block.rows;
  }
#endif

  // Adds `depth` terms to the rows from `row` on, and calls done(row, rows) after each group of them.
  template <class S, class Done>
  void packed_step(const Block& block, int64_t row, int64_t k, int64_t depth, bool resume, Done done) {
    const Tensor &a = p.a, &b = p.b;
    for (int64_t c = 0; c < block.columns; c += width_at(block, c)) {
      const S* from = b.at<S>(0, block.batch, k, block.column + c);
      pack_panel(panels.data + c * depth, from, b.stride[2], b.stride[3], depth, block.columns - c, width_at(block, c));
    }
    for (int64_t in_band = 0; row < block.rows; row += GROUP_ROWS, in_band = (in_band + GROUP_ROWS) % BAND) {
      int64_t rows = rows_at(block, row);
      const S* from = a.at<S>(0, block.batch, block.row + row, k);
      Scalars<T> group = {spare.data + in_band, 1, BAND};
      if (!is_banded) group = as_scalars(spare.data, from, a.stride[2], a.stride[3], rows, depth);
      else if (in_band == 0) pack_panel(spare.data, from, a.stride[3], 1, depth, block.rows - row, BAND);
      multiply_group(block, row, group, depth, resume);
      done(row, rows);
    }
  }

  // Sums `depth` terms for all rows, and follows VECTORS of columns from `c` on to their end.
  template <int VECTORS, class S>
  INLINE void stream_columns(const Block& block, const Scalars<T>& rows, int64_t k, int64_t depth, int64_t c) {
    Vector<T> chains[VECTORS][FEW_ROWS] = {};
    auto add = [&](int64_t at, Vector<T>(&columns)[N], int64_t terms, int64_t v) ALWAYS {
      for (int64_t r = 0; r < block.rows; r++) {
        const T* row = rows.data + r * rows.row_stride + at;
        auto chain = chains[v][r];
        if (terms >= N) {
          UNROLL for (int i = 0; i < N; i++) chain = fused(splat(row[i]), columns[i], chain);
        } else {
          UNROLL for (int i = 0; i < N; i++) {
            if (i < terms) chain = fused(splat(row[i]), columns[i], chain);
          }
        }
        chains[v][r] = chain;
      }
    };
    const S* from = p.b.at<S>(0, block.batch, k, block.column + c);
    for_each_transposed<T, VECTORS>(from, p.b.stride[3], block.columns - c, depth, add);
    for (int v = 0; v < VECTORS; v++) {
      for (int64_t r = 0; r < block.rows; r++) store(sums_of(r) + c + v * N, chains[v][r]);
    }
  }

  // One chain of narrow vectors would wait for its own multiply-adds, and take bfloat16 no faster than float32.
  template <class S>
  void streamed_step(const Block& block, int64_t k, int64_t depth) {
    const S* from = p.a.at<S>(0, block.batch, block.row, k);
    auto rows = as_scalars(spare.data, from, p.a.stride[2], p.a.stride[3], block.rows, depth);
    int64_t c = 0;
    if constexpr (std::is_same_v<S, BFloat16> && N == 8) {
      for (; block.rows <= 2 && c + 2 * N <= block.columns; c += 2 * N) stream_columns<2, S>(block, rows, k, depth, c);
    }
    for (; c < block.columns; c += N) stream_columns<1, S>(block, rows, k, depth, c);
  }

  // Sums the terms from `first` to `end`, and calls done(row, rows) for the rows that have them all.
  template <class S, class Done>
  void chain(const Block& block, int64_t first, int64_t end, Done done) {
    if (p.streams()) return streamed_step<S>(block, first, end - first), done(0, block.rows);
    [[maybe_unused]] bool in_pairs = p.a.stride[3] == 1 && p.b.stride[2] == 1;
    int64_t k = first;
    do {
      int64_t depth = std::min(step, end - k), row = 0;
      auto stepped = [&](int64_t top, int64_t rows) {
        if (k + depth == end) done(top, rows);
      };
#if HAS_PAIRS
      if constexpr (std::is_same_v<S, BFloat16>) {
        if (in_pairs && takes_pairs()) row = step_in_pairs(block, k, depth, k > first, stepped);
        in_pairs = row == block.rows;  // after a plain step, a sum may be subnormal
      }
#endif
      if (row < block.rows) packed_step<S>(block, row, k, depth, k > first, stepped);
    } while ((k += step) < end);
  }

 public:
  Accumulator(const Product& p, int64_t rows, int64_t columns)
      : p(p),
        pitch(columns),
        panels(p.streams() ? N : step * columns + N),
        spare((step + N) * (p.streams() ? rows : is_banded ? BAND : GROUP_ROWS)),
        sums((shares_sums ? GROUP_ROWS : rows) * columns),
        totals(K > p.segment ? rows * columns : 1) {}

  bool has_memory() const { return panels.data && spare.data && sums.data && totals.data; }

  // Calls finish(sums, part) for each part of the block. The first segment ends at `end`, and the others have the full
  // length.
  template <class Finish>
  void accumulate(const Block& block, int64_t end, Finish finish) {
    bool is_long = end < K;
    if (is_long) std::fill_n(totals.data, block.rows * pitch, 0.0);
    auto done = [&](int64_t row, int64_t rows) {
      if (is_long) add_to_totals(totals.data + row * pitch, sums_of(row), rows * pitch);
      if (end < K) return;
      if (is_long) std::copy_n(totals.data + row * pitch, rows * pitch, sums_of(row));
      finish(sums_of(row), Block{block.batch, block.row + row, rows, block.column, block.columns});
    };
    for (int64_t k = 0;; k = std::exchange(end, end + p.segment)) {
      with_storage<T>(p.a.dtype, [&](auto storage) { chain<decltype(storage)>(block, k, std::min(end, K), done); });
      if (end >= K) return;
    }
  }
};

// Adding 0 where there is no bias turns -0 into the +0 that a K padded with zeros would give.
template <class T>
void read_addends(Vector<T>* addends, const Tensor& bias, const Block& block, int64_t row) {
  for (int64_t c = 0; c < block.columns; c += LANES<T>, addends++) {
    *addends = Vector<T>{};
    if (!bias.data) continue;
    with_storage<T>(bias.dtype, [&](auto storage) {
      auto from = bias.at<decltype(storage)>(0, block.batch, row, block.column + c);
      *addends += widen<T>(from, bias.stride[3], block.columns - c);
    });
  }
}
