// out[i][m][n] = exact sum over k of (a[i][m][k] - b[i][n][k])^2, in float32
//
// Rounding: each difference, each square, and the sum.
// Free:     the blocks, the vector width and the threads.
#include "lane_sums.h"

using namespace bi_compile;

INLINE Vector<float> square(Vector<float> x) { return x * x; }

// The tensors are out, a and b. Returns false if memory ran out.
extern "C" bool run(const Tensor* tensors, int64_t threads) {
  constexpr int64_t N = LANES<float>, BLOCK_ROWS = 256, ROWS = 4, WORK_PER_THREAD = 1 << 16;
  const Tensor &out = tensors[0], &a = tensors[1], &b = tensors[2];
  int64_t rows = a.size[2], columns = b.size[2], depth = a.size[3];
  int64_t blocks = ceil_div(rows, BLOCK_ROWS), panels = ceil_div(columns, N), tasks = out.size[1] * blocks * panels;
  threads = team_for(out.size[1] * rows * columns * depth / WORK_PER_THREAD, threads);

  bool done = true;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(&& : done)
  {
    Scratch<Vector<float>> panel(depth + 1);
    done = panel.data != nullptr;
#pragma omp for schedule(static) nowait
    for (int64_t task = 0; task < tasks; task++) {
      if (!done) continue;
      int64_t batch = task / panels / blocks, top = task / panels % blocks * BLOCK_ROWS, left = task % panels * N;
      int64_t width = std::min(N, columns - left);
      for (int64_t k = 0; k < depth; k++) panel.data[k] = widen<float>(b.at<float>(0, batch, left, k), b.stride[2], width);
      for (int64_t row = top, end = std::min(top + BLOCK_ROWS, rows); row < end; row += ROWS) {
        const float* points[ROWS];
        UNROLL for (int i = 0; i < ROWS; i++) points[i] = a.at<float>(0, batch, std::min(row + i, end - 1));
        auto difference = [&](int i, int64_t k) { return points[i][k * a.stride[3]] - panel.data[k]; };
        Vector<int32_t> widest[ROWS] = {};  // the largest difference has the largest square
        for (int64_t k = 0; k < depth; k++) {
          UNROLL for (int i = 0; i < ROWS; i++) widest[i] = larger_magnitude(widest[i], difference(i, k));
        }
        for (int i = 0; i < std::min(ROWS, end - row); i++) {
          auto largest = larger_magnitude(splat(0), square(bits_as<Vector<float>>(widest[i])));
          auto sums = lane_sums_up_to(largest, depth, [&](int64_t k) { return square(difference(i, k)); });
          for (int64_t lane = 0; lane < width; lane++) *out.at<float>(0, batch, row + i, left + lane) = sums[lane];
        }
      }
    }
  }
  return done;
}
