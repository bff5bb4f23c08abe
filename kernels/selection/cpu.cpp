// values[r] and indices[r] = the start of the stable, descending sort of x[r]
//
// Order: NaN first, and of equal values the lowest index first. No two elements tie.
// Free:  the vector width, the room for candidates and the threads.
#include "../matmul/panel.h"
#include "../pointwise/lanes.h"

using namespace bi_compile;

struct Candidate {
  Wide value;
  int64_t index;

  bool operator<(const Candidate& other) const {
    if (value > other.value || value < other.value) return value > other.value;
    bool is_nan = value != value;
    return is_nan == (other.value != other.value) ? index < other.index : is_nan;
  }
};

// Leaves the best k at the start of `found`. Whenever that is full, its k-th best becomes a bar for later elements.
template <class S>
void select(Candidate* found, int64_t room, int64_t k, const S* row, int64_t stride, int64_t size) {
  constexpr int64_t N = LANES<Wide>, RUN = 4;
  int64_t count = 0;
  Wide bar = NAN;  // which all pass
  for (int64_t start = 0; start < size; start += RUN * N) {
    Vector<Wide> run[RUN];
    Integers<Vector<Wide>> passes = {};
    UNROLL for (int64_t i = 0; i < RUN; i++) {
      run[i] = widen<Wide>(row + (start + i * N) * stride, stride, size - start - i * N);
      passes |= ~(run[i] <= bar);
    }
    if (!any(passes)) continue;
    for (int64_t i = 0; i < std::min(RUN * N, size - start); i++) {
      found[count] = {run[i / N][i % N], start + i};
      count += !(found[count].value <= bar);
    }
    if (count + RUN * N <= room) continue;
    std::nth_element(found, found + k - 1, found + count);
    count = k, bar = found[k - 1].value;
    if (bar != bar) break;
  }
  std::nth_element(found, found + k - 1, found + count);
  std::sort(found, found + k);
}

// The tensors are values, indices and x. Returns false if memory ran out.
extern "C" bool run(const Tensor* tensors, int64_t threads) {
  constexpr int64_t WORK_PER_THREAD = 1 << 16;
  const Tensor &values = tensors[0], &indices = tensors[1], &x = tensors[2];
  int64_t rows = x.size[2], size = x.size[3], k = values.size[3], room = 2 * k + VECTOR_BYTES;
  threads = team_for(std::min(rows * size / WORK_PER_THREAD, rows), threads);

  bool done = true;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(&& : done)
  {
    Scratch<Candidate> found(room);
    done = found.data != nullptr;
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < rows; row++) {
      if (!done) continue;
      with_storage<Wide>(x.dtype, [&](auto storage) {
        using S = decltype(storage);
        select(found.data, room, k, x.at<S>(0, 0, row), x.stride[3], size);
        for (int64_t i = 0; i < k; i++) {
          *indices.at<int64_t>(0, 0, row, i) = found.data[i].index;
          *values.at<S>(0, 0, row, i) = *x.at<S>(0, 0, row, found.data[i].index);
        }
      });
    }
  }
  return done;
}
