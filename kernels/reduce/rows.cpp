// out[r][c] = exact sum of x[r][c] and of terms[i][c] for each i whose row is r
//
// Rounding: the sum to float32, and that to the type of x.
// Free:     the order of the terms, the vector width and the threads.
#include "lane_sums.h"

using namespace bi_compile;

namespace {

// Clang 14 cannot capture `terms` in a lambda inside an OpenMP loop inside a generic lambda, so this is a function.
template <class S>
void add_rows(const Tensor* tensors, int64_t threads) {
  constexpr int64_t N = LANES<float>, WORK_PER_THREAD = 1 << 15;
  const Tensor &out = tensors[0], &x = tensors[1], &terms = tensors[2];
  const int64_t *rows = tensors[3].at<int64_t>(0, 0), *order = tensors[4].at<int64_t>(0, 0);
  int64_t count = terms.size[2], columns = x.size[3];
  threads = team_for((x.size[2] + count) * columns / WORK_PER_THREAD, threads);

#pragma omp parallel for schedule(guided, 4) num_threads(threads) if (threads > 1)
  for (int64_t row = 0; row < x.size[2]; row++) {
    const int64_t *first = std::lower_bound(rows, rows + count, row), *end = std::upper_bound(first, rows + count, row);
    const int64_t* own = order + (first - rows);
    for (int64_t column = 0; column < columns; column += N) {
      auto old = widen<float>(x.at<S>(0, 0, row, column), x.stride[3], columns - column);
      auto term = [&](int64_t i) {
        return i ? widen<float>(terms.at<float>(0, 0, own[i - 1], column), terms.stride[3], columns - column) : old;
      };
      auto sums = first == end ? old + 0.0f : lane_sums(end - first + 1, term);
      narrow_into<float>(out.at<S>(0, 0, row, column), sums, columns - column);
    }
  }
}

}  // namespace

// The tensors are out, x, terms, the terms' rows in ascending order, and which term each of those belongs to.
extern "C" bool run(const Tensor* tensors, int64_t threads) {
  with_storage<float>(tensors[1].dtype, [&](auto storage) { add_rows<decltype(storage)>(tensors, threads); });
  return true;
}
