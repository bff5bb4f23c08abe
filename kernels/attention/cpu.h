// What attention and its backward pass share.
#pragma once

#include "../matmul/panel.h"

// Call in call.py. Its tensors come first in the list that a kernel is given.
struct Call {
  static constexpr int TENSORS = 6;
  const Tensor &q, &k, &v, &mask, &ranges, &seeds;  // `ranges` is a summary that comes without a mask
  bool causal;
  double scale, masked;
  uint32_t threshold;

  // The first of a query's keys for side 0, and their end for side 1.
  int64_t bound(int64_t position, int side) const {
    return std::clamp<int64_t>(*ranges.at<int32_t>(0, 0, position, side), 0, k.size[2]);
  }
};

template <class T>
using Words = Vector<uint32_t, LANES<T>>;

// 1 for the weights that dropout keeps, and 0 for the others. This is `kept` in triton_softmax.py.
template <class T>
INLINE Vector<T> kept(Words<T> seeds, Words<T> keys, uint32_t threshold) {
  auto bits = seeds + keys * 0x9e3779b9u;
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return __builtin_convertvector(-(bits >> 8 >= threshold), Vector<T>);
}

// Calls body with a value of the mask's type.
template <class T, class Body>
INLINE void with_mask_storage(const Tensor& mask, Body body) {
  mask.dtype == BOOL ? body(Bool{}) : with_storage<T>(mask.dtype, body);
}

// The type of q, k and v. Each has a library of its own.
using Stored = std::conditional_t<is_built(BFLOAT16), BFloat16, std::conditional_t<is_built(FLOAT16), Float16, Wide>>;

// Calls body(task, scratch) for each task, on any thread. Returns false if memory ran out.
template <class T, class Body>
bool for_each_task(int64_t tasks, int64_t threads, int64_t scratch_size, Body body) {
  bool done = true;
#pragma omp parallel num_threads(threads) if (tasks > 1) reduction(&& : done)
  {
    Scratch<T> scratch(scratch_size);
    done = scratch.data != nullptr;
#pragma omp for schedule(dynamic, std::max<int64_t>(tasks / (32 * threads), 1)) nowait
    for (int64_t task = 0; task < tasks; task++) {
      if (done) body(task, scratch.data);
    }
  }
  return done;
}
