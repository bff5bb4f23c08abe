// out[i][m][n] = exact sum over k of (a[i][m][k] - b[i][n][k])^2, in float32
//
// Rounding: each difference, each square, and the sum.
// Free:     the blocks, the vector width and the threads.
//
// The exact sum passes twice over its terms. One pass of compensated summation brackets it instead, and both ends
// usually round to the same float32. The other sums are taken by their definition. Brackets are too wide for very long
// sums and for points that are close within a scattered block, so a task whose brackets mostly stay open gives them up.
#include "lane_sums.h"

using namespace bi_compile;

namespace {

using Real = Vector<float>;
using Whole = Vector<int32_t>;
constexpr int64_t N = LANES<float>, BLOCK_ROWS = 256, TILE_ROWS = 4;

INLINE Real square(Real x) { return x * x; }

// A few points of `a`, and one point of `b` in each lane of the panel.
struct Tile {
  const float* points[TILE_ROWS];
  const Real* panel;
  int64_t stride, depth;
};

struct Bracket {
  Real low, high;
};

INLINE Real exact_sums(const Tile& tile, int row) {
  return lane_sums(tile.depth, [&](int64_t k) { return square(tile.points[row][k * tile.stride] - tile.panel[k]); });
}

// No difference is larger than `reach`, but for a few roundings. A bracket is NaN if anything is not finite.
INLINE void bracket_sums(const Tile& tile, const Real (&reach)[TILE_ROWS], Bracket (&brackets)[TILE_ROWS]) {
  constexpr int64_t RUN = 32;
  static volatile float hidden = 1;  // two of the five additions run as products, for which AMD has units of their own
  const Real one = splat<float>(hidden);

  // A sum starts above every term, so that the error of each addition is a float32 that two subtractions find.
  // The least start keeps the margin above what flushing subnormals to zero can lose.
  Real starts[TILE_ROWS], sums[TILE_ROWS], errors[TILE_ROWS] = {}, terms[TILE_ROWS] = {};
  auto add = [](Real& sum, Real term) ALWAYS {
    Real before = std::exchange(sum, sum + term);
    return term - (sum - before);
  };
  UNROLL for (int i = 0; i < TILE_ROWS; i++) sums[i] = starts[i] = square(reach[i]) * 0x1.01p0f + 0x1p-60f;
  for (int64_t first = 0; first < tile.depth; first += RUN) {
    for (int64_t k = first, end = std::min(first + RUN, tile.depth); k < end; k++) {
      UNROLL for (int i = 0; i < TILE_ROWS; i++) {
        errors[i] = ::fused(add(sums[i], terms[i]), one, errors[i]);  // one step late, so that it need not wait
        terms[i] = square(::fused(tile.panel[k], -one, splat(tile.points[i][k * tile.stride])));
      }
    }
    UNROLL for (int i = 0; i < TILE_ROWS; i++) errors[i] = add(sums[i], errors[i]);
  }

  // The errors stay below (RUN + 2) * 2^-24 of the sum, and each addition to them is off by 2^-24 of that. The exact sum
  // moves each term by up to 2^-36 of the power of two below the largest. The factors leave room for their own roundings.
  UNROLL for (int i = 0; i < TILE_ROWS; i++) {
    Real error = errors[i] + add(sums[i], terms[i]), total = sums[i];
    error += add(total, -starts[i]);
    Real above_total = total + sums[i] * 0x1p-20f, largest = above_total < starts[i] ? above_total : starts[i];
    Real power = bits_as<Real>(bits_as<Whole>(largest) & 0x7f800000);
    Real margin = (sums[i] * ((RUN + 4) * 0x1p-48f) + power * 0x1.01p-36f) * float(tile.depth + 2);
    brackets[i] = {total + (error - margin), total + (error + margin)};
  }
}

// The mean of some points, and each one's largest difference from it. Any other center would give the same results.
void find_radii(const Tensor& a, int64_t batch, int64_t top, int64_t rows, Real* center, float* radii) {
  int64_t depth = a.size[3];
  auto part = [&](int64_t row, int64_t k) { return widen<float>(a.at<float>(0, batch, top + row, k), a.stride[3], depth - k); };
  std::fill_n(center, ceil_div(depth, N), Real{});
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t k = 0; k < depth; k += N) center[k / N] += part(row, k) * (1.0f / rows);
  }
  for (int64_t row = 0; row < rows; row++) {
    Whole widest = {};
    for (int64_t k = 0; k < depth; k += N) widest = larger_magnitude(widest, part(row, k) - center[k / N]);
    for (int lane = 1; lane < N; lane++) widest[0] = std::max(widest[0], widest[lane]);
    radii[row] = bits_as<float>(widest[0]);
  }
}

}  // namespace

// The tensors are out, a and b. Returns false if memory ran out.
extern "C" bool run(const Tensor* tensors, int64_t threads) {
  constexpr int64_t WORK_PER_THREAD = 1 << 16;
  const Tensor &out = tensors[0], &a = tensors[1], &b = tensors[2];
  int64_t rows = a.size[2], columns = b.size[2], depth = a.size[3];
  int64_t blocks = ceil_div(rows, BLOCK_ROWS), panels = ceil_div(columns, N), tasks = out.size[1] * blocks * panels;
  threads = team_for(out.size[1] * rows * columns * depth / WORK_PER_THREAD, threads);

  bool done = true;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(&& : done)
  {
    Scratch<Real> panel(depth + 1), center(depth / N + 1);
    float radii[BLOCK_ROWS];
    int64_t centered = -1;  // the block that those two are for
    done = panel.data != nullptr && center.data != nullptr;
#pragma omp for schedule(static) nowait
    for (int64_t task = 0; task < tasks; task++) {
      if (!done) continue;
      int64_t block = task / panels, batch = block / blocks, top = block % blocks * BLOCK_ROWS, left = task % panels * N;
      int64_t height = std::min(BLOCK_ROWS, rows - top), width = std::min(N, columns - left);
      if (std::exchange(centered, block) != block) find_radii(a, batch, top, height, center.data, radii);
      pack_panel(reinterpret_cast<float*>(panel.data), b.at<float>(0, batch, left), b.stride[3], b.stride[2], depth, width, N);
      Whole widest = {};
      for (int64_t k = 0; k < depth; k++) widest = larger_magnitude(widest, panel.data[k] - center.data[k / N][k % N]);

      int64_t credit = TILE_ROWS;  // a closed bracket adds one, and an open one takes one
      for (int64_t row = 0; row < height; row += TILE_ROWS) {
        Tile tile = {{}, panel.data, a.stride[3], depth};
        Real reach[TILE_ROWS];
        UNROLL for (int i = 0; i < TILE_ROWS; i++) {
          int64_t place = std::min(row + i, height - 1);
          tile.points[i] = a.at<float>(0, batch, top + place), reach[i] = radii[place] + bits_as<Real>(widest);
        }
        Bracket brackets[TILE_ROWS];
        bool bracketed = credit > 0;
        if (bracketed) bracket_sums(tile, reach, brackets);
        for (int i = 0; i < std::min(TILE_ROWS, height - row); i++) {
          bool closed = bracketed && !any(brackets[i].low != brackets[i].high);
          credit += closed ? 1 : -1;
          Real sums = closed ? brackets[i].low : exact_sums(tile, i);
          for (int64_t lane = 0; lane < width; lane++) *out.at<float>(0, batch, top + row + i, left + lane) = sums[lane];
        }
      }
    }
  }
  return done;
}
