// One block of a product's outputs, from its operands to its rounded results.
#pragma once

#include "panel.h"

constexpr int64_t BLOCK_DEPTH = 192, BLOCK_PANELS = 8;

// The bias broadcasts. `segment` is the number of terms in one chain.
struct Product {
  Tensor out, a, b, bias;
  int64_t segment;

  Product(const Tensor* t, int64_t segment) : out(t[0]), a(t[1]), b(t[2]), bias(t[3]), segment(segment) {
    for (int dim = 0; dim < 4; dim++) bias.stride[dim] *= bias.size[dim] != 1;
  }
};

struct Block {
  int64_t batch, row, rows, column, columns;
};

// One thread's memory, for blocks of up to `rows` and `columns`. The columns are whole panels.
template <class T>
class Accumulator {
  const Product& p;
  Scratch<T> memory;
  Scratch<double> totals;
  T *panel, *spare;

#if HAS_PAIRS
  // As `chain`, for operands that are dense along k. False if a term is out of range, and `sums` is then not done.
  bool chain_in_pairs(Block block, int64_t first, int64_t end) {
    constexpr int64_t N = LANES<Pair>;
    const Tensor &a = p.a, &b = p.b;
    auto pairs = [](T* memory) { return reinterpret_cast<Pair*>(memory); };
    PairReader reader;
    for (int64_t k = first; k < end; k += 2 * BLOCK_DEPTH) {
      int64_t terms = std::min(2 * BLOCK_DEPTH, end - k), depth = ceil_div(terms, 2), pitch = ceil_div(depth, N) * N;
      for (int64_t row = 0; row < block.rows; row++) {
        auto from = a.at<BFloat16>(0, block.batch, block.row + row, k);
        for (int64_t i = 0; i < depth; i += N) store(spare + row * pitch + i, reader.read(from + 2 * i, terms - 2 * i));
      }
      for (int64_t c = 0; c < block.columns; c += WIDTH<T>) {
        auto columns = b.at<BFloat16>(0, block.batch, k, block.column + c);
        reader.pack(pairs(panel), WIDTH<T>, columns, b.stride[3], terms, block.columns - c);
        if (!reader.were_all_in_range()) return false;
        Scalars<Pair> rows = {pairs(spare), pitch, 1};
        k_loop(pairs(sums + c * block.rows), rows, pairs(panel), block.rows, depth, k > first);
      }
    }
    return first < end;
  }
#endif

  template <class S>
  void chain(Block block, int64_t k, int64_t end) {
    const Tensor &a = p.a, &b = p.b;
#if HAS_PAIRS
    if constexpr (std::is_same_v<S, BFloat16>) {
      if (a.stride[3] == 1 && b.stride[2] == 1 && takes_pairs() && chain_in_pairs(block, k, end)) return;
    }
#endif
    bool resume = false;
    do {
      int64_t depth = std::min(BLOCK_DEPTH, end - k);
      auto rows = as_scalars(spare, a.at<S>(0, block.batch, block.row, k), a.stride[2], a.stride[3], block.rows, depth);
      for (int64_t c = 0; c < block.columns; c += WIDTH<T>) {
        const S* columns = b.at<S>(0, block.batch, k, block.column + c);
        pack_panel(panel, columns, b.stride[2], b.stride[3], depth, block.columns - c);
        k_loop(sums + c * block.rows, rows, panel, block.rows, depth, resume);
      }
      resume = true;
    } while ((k += BLOCK_DEPTH) < end);
  }

 public:
  T* sums;  // a panel after a panel

  Accumulator(const Product& p, int64_t rows, int64_t columns)
      : p(p),
        memory(BLOCK_DEPTH * WIDTH<T> + rows * (BLOCK_DEPTH + columns)),
        totals(p.a.size[3] > p.segment ? rows * columns : 1) {
    panel = memory.data;
    spare = panel + BLOCK_DEPTH * WIDTH<T>;
    sums = spare + rows * BLOCK_DEPTH;
  }

  bool has_memory() const { return memory.data && totals.data; }

  // Fills `sums`. The first segment ends at `end`, and the others have the full length.
  void accumulate(Block block, int64_t end) {
    int64_t K = p.a.size[3], count = block.rows * ceil_div(block.columns, WIDTH<T>) * WIDTH<T>;
    auto run = [&](int64_t from, int64_t to) {
      with_storage<T>(p.a.dtype, [&](auto storage) { chain<decltype(storage)>(block, from, std::min(to, K)); });
    };
    if (end >= K) return run(0, K);
    std::fill_n(totals.data, count, 0.0);
    for (int64_t k = 0; k < K; k = std::exchange(end, end + p.segment)) {
      run(k, end);
      add_to_totals(totals.data, sums, count);
    }
    std::copy_n(totals.data, count, sums);
  }
};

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
