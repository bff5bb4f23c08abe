// out[n][k] = (level of code[n][k] - point[n][g]) * scale[n][g] + shift[n][g], where g is the group of k
//
// Rounding: each step to float32, and the last to the type of out. With `in_steps`, all of them to that type.
// Free:     the vector width and the threads.
#include "../runtime/storage.h"

namespace {

constexpr int64_t N = LANES<float>, PART = 128;
enum Packing : int64_t { BYTES, LOW_FIRST, HIGH_FIRST, TILED };

template <class S>
INLINE Vector<float> rounded(Vector<float> x, bool in_steps) {
  if (!in_steps) return x;
  S lanes[N];
  narrow_into<float>(lanes, x, N);
  return widen<float>(lanes);
}

// A run has N terms. Eight rows of a tiled weight take turns, with 16 words each.
INLINE void read_codes(int32_t* to, const Tensor& codes, int64_t row, int64_t first, int64_t count, Packing packing) {
  const uint8_t* bytes = codes.at<uint8_t>(0, 0, packing == TILED ? row / 8 * 8 : row);
  for (int64_t i = 0, k = first; i < count; i++, k++) {
    if (packing == BYTES) {
      to[i] = bytes[k];
    } else if (packing == TILED) {
      int64_t word = k / PART * 128 + row % 8 * 16 + k % 8 / 2 * 4 + k % PART / 32, place = k % 32 / 8 + k % 2 * 4;
      to[i] = bytes[4 * word + place / 2] >> place % 2 * 4 & 15;
    } else {
      to[i] = bytes[k / 2] >> (k % 2 == (packing == LOW_FIRST)) * 4 & 15;
    }
  }
}

}  // namespace

// The tensors are out, the codes as bytes, each code's level, and a row of scales, points and shifts for each of out's.
extern "C" bool run(const Tensor* tensors, int64_t threads, int64_t group, Packing packing, bool in_steps) {
  constexpr int64_t WORK_PER_THREAD = 1 << 15;
  const Tensor &out = tensors[0], &codes = tensors[1], &scales = tensors[3], &points = tensors[4], &shifts = tensors[5];
  const float* levels = tensors[2].at<float>(0, 0);
  int64_t K = out.size[3];
  threads = team_for(out.size[2] * K / WORK_PER_THREAD, threads);

  with_storage<float>(out.dtype, [&](auto storage) {
    using S = decltype(storage);
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t row = 0; row < out.size[2]; row++) {
      for (int64_t g = 0; g * group < K; g++) {
        auto own = [&](const Tensor& x) { return splat<float>(x.data ? *x.at<float>(0, 0, row, g) : 0.0f); };
        auto point = own(points), scale = rounded<S>(own(scales), in_steps), shift = rounded<S>(own(shifts), in_steps);
        auto decode = [&](const float* from, S* to, int64_t count) {
          auto value = (rounded<S>(widen<float>(from), in_steps) - point) * scale;
          narrow_into<float>(to, shifts.data ? rounded<S>(value, in_steps) + shift : value, count);
        };
        S table[16];  // of a group's weights of 4 bits
        for (int64_t i = 0; i < 16 && packing != BYTES; i += N) decode(levels + i, table + i, N);
        for (int64_t k = g * group, end = std::min(k + group, K); k < end; k += N) {
          int64_t count = std::min(N, end - k);
          int32_t run[N] = {};
          float values[N];
          S* to = out.at<S>(0, 0, row, k);
          read_codes(run, codes, row, k, count, packing);
          if (packing == BYTES) {
            for (int64_t i = 0; i < N; i++) values[i] = levels[run[i]];
            decode(values, to, count);
          } else {
            for (int64_t i = 0; i < count; i++) to[i] = table[run[i]];
          }
        }
      }
    }
  });
  return true;
}
