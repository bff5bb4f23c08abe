// Runs a program of program.py. Each step is a loop over one stretch of a row, which stays in the cache.
// Rows that are reduced, and are short or lie side by side, are taken across instead: each has a lane of its own.
//
// Free: the length of a stretch, the way, the vector width and the threads.
#include <vector>

#include "../reduce/lane_sums.h"
// This defines the functions and FUNCTIONS, and numbers the operations.
#include "generated.h"

namespace {
using namespace bi_compile;

constexpr int64_t STRETCH = 512, WORK_PER_THREAD = 1 << 15;
constexpr int64_t SHORT_ROW = 24, LONGEST_ROW_ACROSS = 1 << 13;

struct Step {
  int64_t operation, varies, operands[3];
};

// The header of the plan that cpu.py packs. The steps, the steps that are results, the sizes, and then each
// tensor's dtype and strides follow it. The results are the first tensors.
struct Plan {
  int64_t reduces, step_count, result_count, tensor_count, rank;
  const Step* steps() const { return reinterpret_cast<const Step*>(this + 1); }
  const int64_t* results() const { return reinterpret_cast<const int64_t*>(steps() + step_count); }
  const int64_t* sizes() const { return results() + result_count; }
  Dtype dtype(int64_t tensor) const { return Dtype(strides(tensor)[-1]); }
  const int64_t* strides(int64_t tensor) const { return sizes() + rank + tensor * (rank + 1) + 1; }

  bool goes_across() const {
    if (!reduces || rank < 2 || sizes()[rank - 2] < LANES<float> / 2 || sizes()[rank - 1] > LONGEST_ROW_ACROSS) return false;
    return sizes()[rank - 1] <= SHORT_ROW || strides(result_count)[rank - 2] == 1;
  }
};

// The values of a step: one vector after the other, or with a pace of 0 the same one again and again.
template <class T>
struct Values {
  const T* data;
  int64_t pace;
  INLINE Vector<T> operator[](int64_t i) const { return load<T>(data + (i & pace)); }
};

template <class T>
INLINE Vector<T> nearest_whole(Vector<T> x) {
  const auto large = splat<T>(sizeof(T) == 4 ? 0x1p23 : 0x1p52), size = magnitude(x);
  return size < large ? with_sign(size + large - large, x) : x;
}

template <class S, class T>
INLINE Vector<T> rounded_to(Vector<T> x) {
  if constexpr (std::is_same_v<T, float>) {
    auto bits = narrow<S, T>(x);
    S lanes[LANES<T>];
    store(lanes, bits);
    return widen<T>(lanes);
  }
  return x;
}

// Calls body with each vector of a row. Lanes past its end hold `filler`.
template <class Body>
INLINE void for_each_vector(Values<float> x, int64_t count, float filler, Body body) {
  int64_t i = 0;
  for (; i + LANES<float> <= count; i += LANES<float>) body(x[i]);
  if (i == count) return;
  auto last = x[i];
  for (int64_t lane = count - i; lane < LANES<float>; lane++) last[lane] = filler;
  body(last);
}

float largest(Values<float> x, int64_t count) {
  auto best = splat(-INFINITY), spoiled = best;
  for_each_vector(x, count, -INFINITY, [&](auto v) { best = v > best ? v : best, spoiled = v == v ? spoiled : v; });
  float result = -INFINITY;
  for (int i = 0; i < LANES<float>; i++) result = spoiled[i] != spoiled[i] || result != result ? NAN : std::max(result, best[i]);
  return result;
}

Vector<float> across_rows(int64_t operation, Values<float> x, int64_t count) {
  auto term = [&](int64_t i) { return x[i * LANES<float>]; };
  if (operation != AMAX) return lane_sums(count, term, operation == MEAN);
  auto best = term(0);
  for (int64_t i = 1; i < count; i++) best = best > term(i) ? best : best == best ? term(i) : best;
  return best;
}

// The arithmetic of `exact_sum`. A term on its grid has up to 37 bits, and is added as two parts that fit 32.
float exact_sum(Values<float> x, int64_t count, bool mean) {
  using Whole = Vector<int32_t>;
  Whole top = {};
  for_each_vector(x, count, 0, [&](auto v) { top = bits_as<Whole>(magnitude(v)) > top ? bits_as<Whole>(magnitude(v)) : top; });
  int32_t most = 0;
  for (int i = 0; i < LANES<float>; i++) most = std::max(most, top[i]);
  if (most >= 0x7f800000) {
    float special = 0;
    for (int64_t i = 0; i < count; i++) special += std::isfinite(x.data[i & x.pace]) ? 0 : x.data[i & x.pace];
    return special;
  }
  int32_t exponent = std::clamp(most >> 23, 1, 253);
  const auto inverse = splat(bits_as<float>((254 - exponent) << 23));
  int64_t total = 0, pending = 0;
  Whole highs = {}, lows = {};
  auto flush = [&] {
    for (int i = 0; i < LANES<float>; i++) total += highs[i] * int64_t(1 << 18) + lows[i];
    highs = lows = Whole{};
  };
  for_each_vector(x, count, 0, [&](auto v) {
    auto scaled = v * inverse * 0x1p17f, high = scaled + 0x1.8p23f;
    auto low = (scaled - (high - 0x1.8p23f)) * 0x1p18f + 0x1.8p23f;
    highs += bits_as<Whole>(high) - 0x4b400000, lows += bits_as<Whole>(low) - 0x4b400000;
    if (++pending % 2048 == 0) flush();
  });
  flush();
  float sum = float(double(total)) * 0x1p-35f + 0.0f;
  return (mean ? sum / float(count) : sum) * bits_as<float>(exponent << 23);
}

template <class T>
class Machine {
  static constexpr int N = LANES<T>;
  const Plan& plan;
  char* const* data;
  const bool is_across = plan.goes_across();
  const int64_t last = plan.rank - 1, along = last - is_across;  // the dimension of the lanes
  const int64_t lines = is_across ? plan.sizes()[last] : 1;
  std::vector<Values<T>> values;
  std::vector<T*> registers;
  std::vector<int64_t> offsets;

  // Calls body with the tensor's first element of this stretch.
  template <class Body>
  INLINE void with_tensor(int64_t tensor, Body body) {
    auto typed = [&](auto storage) { body(reinterpret_cast<decltype(storage)*>(data[tensor]) + offsets[tensor]); };
    plan.dtype(tensor) == BOOL ? typed(Bool{}) : with_storage<T>(plan.dtype(tensor), typed);
  }

  void read(int64_t step, int64_t tensor, int64_t count) {
    int64_t stride = plan.strides(tensor)[along], pitch = plan.strides(tensor)[last];
    values[step] = {registers[step], stride || is_across ? -1 : 0};
    with_tensor(tensor, [&](auto* from) {
      using S = std::remove_pointer_t<decltype(from)>;
      if constexpr (std::is_same_v<S, T>) {
        if (stride == 1 && count % N == 0 && !is_across) return void(values[step].data = from);
      }
      for (int64_t line = 0; line < lines; line++, from += pitch) {
        for (int64_t i = 0; i < (stride ? count : 1); i += N) {
          auto v = widen<T>(from + i * stride, stride, stride ? count - i : N);
          store(registers[step] + line * N + i, std::is_same_v<S, Bool> ? (v == 0 ? splat<T>(1) : Vector<T>{}) : v);
        }
      }
    });
  }

  void write(int64_t tensor, Values<T> x, int64_t count) {
    int64_t stride = plan.strides(tensor)[along], pitch = plan.strides(tensor)[last];
    count = stride ? count : 1;
    with_tensor(tensor, [&](auto* to) {
      using S = std::remove_pointer_t<decltype(to)>;
      for (int64_t first = 0; first < (pitch ? lines : 1) * N; first += N, to += pitch) {
        if constexpr (std::is_same_v<S, Bool>) {
          for (int64_t i = 0; i < count; i++) to[i * stride].set = x.data[((first + i - i % N) & x.pace) + i % N] != 0;
        } else {
          for (int64_t i = 0; i < count; i += N) {
            S lanes[N];
            narrow_into<T>(stride == 1 ? to + i : lanes, x[first + i], stride == 1 ? count - i : N);
            for (int64_t j = 0; stride != 1 && j < std::min<int64_t>(N, count - i); j++) to[(i + j) * stride] = lanes[j];
          }
        }
      }
    });
  }

  void compute(int64_t place, const Step& step, int64_t count) {
    const auto a = values[step.operands[0]], b = values[step.operands[1]], c = values[step.operands[2]];
    const auto one = splat<T>(1), zero = Vector<T>{};
    T* out = registers[place];
    int64_t end = !step.varies ? 1 : is_across ? lines * N : count;
#define EACH(operation, ...) \
  case operation:            \
    for (int64_t i = 0; i < end; i += N) store(out + i, Vector<T>(__VA_ARGS__)); \
    break;
    switch (step.operation) {
      EACH(ADD, a[i] + b[i])
      EACH(SUB, a[i] - b[i])
      EACH(MUL, a[i] * b[i])
      EACH(DIV, a[i] / b[i])
      EACH(MAXIMUM, a[i] > b[i] ? a[i] : a[i] == a[i] ? b[i] : a[i])
      EACH(MINIMUM, a[i] < b[i] ? a[i] : a[i] == a[i] ? b[i] : a[i])
      EACH(EQ, a[i] == b[i] ? one : zero)
      EACH(LT, a[i] < b[i] ? one : zero)
      EACH(LE, a[i] <= b[i] ? one : zero)
      EACH(WHERE, a[i] != 0 ? b[i] : c[i])
      EACH(NEG, -a[i])
      EACH(ABS, magnitude(a[i]))
      EACH(SQRT, root(a[i]))
      EACH(ROUND, nearest_whole<T>(a[i]))
      EACH(FLOOR, with_sign(nearest_whole<T>(a[i]) - (nearest_whole<T>(a[i]) > a[i] ? one : zero), a[i]))
      EACH(CEIL, with_sign(nearest_whole<T>(a[i]) + (nearest_whole<T>(a[i]) < a[i] ? one : zero), a[i]))
      EACH(TRUNC, with_sign(magnitude(nearest_whole<T>(a[i])) - (magnitude(nearest_whole<T>(a[i])) > magnitude(a[i]) ? one : zero), a[i]))
      EACH(TO_BFLOAT16, rounded_to<BFloat16, T>(a[i]))
      EACH(TO_FLOAT16, rounded_to<Float16, T>(a[i]))
      FUNCTIONS
      default:
        if constexpr (std::is_same_v<T, float>) {
          if (is_across) return store(out, across_rows(step.operation, a, lines));
          store(out, splat(step.operation == AMAX ? largest(a, count) : exact_sum(a, count, step.operation == MEAN)));
        }
    }
  }

 public:
  static int64_t room(const Step& step, int64_t width) { return step.varies ? width + N : N; }

  Machine(const Plan& plan, char* const* data, const void* constants, T* scratch, int64_t width)
      : plan(plan), data(data), values(plan.step_count), registers(plan.step_count), offsets(plan.tensor_count) {
    for (int64_t place = 0; place < plan.step_count; place++) {
      const Step& step = plan.steps()[place];
      registers[place] = scratch, values[place] = {scratch, step.varies ? -1 : 0};
      if (step.operation == CONSTANT) store(scratch, splat(static_cast<const T*>(constants)[step.operands[0]]));
      scratch += room(step, width);
    }
  }

  // `row` counts over the dimensions before that of the lanes, and `column` along it.
  void run(int64_t row, int64_t column, int64_t count) {
    for (int64_t tensor = 0; tensor < plan.tensor_count; tensor++) offsets[tensor] = column * plan.strides(tensor)[along];
    for (int64_t dim = along - 1; dim >= 0; row /= plan.sizes()[dim--]) {
      int64_t index = row % plan.sizes()[dim];
      for (int64_t tensor = 0; tensor < plan.tensor_count; tensor++) offsets[tensor] += index * plan.strides(tensor)[dim];
    }
    for (int64_t place = 0; place < plan.step_count; place++) {
      const Step& step = plan.steps()[place];
      if (step.operation == INPUT) read(place, plan.result_count + step.operands[0], count);
      else if (step.operation != CONSTANT) compute(place, step, count);
    }
    for (int64_t result = 0; result < plan.result_count; result++) write(result, values[plan.results()[result]], count);
  }
};

template <class T>
bool run_typed(const Plan& plan, char* const* data, const void* constants, int64_t threads) {
  bool is_across = plan.goes_across();
  int64_t along = plan.rank - 1 - is_across, lines = is_across ? plan.sizes()[along + 1] : 1;
  int64_t columns = plan.sizes()[along], rows = 1, room = 0;
  for (int64_t dim = 0; dim < along; dim++) rows *= plan.sizes()[dim];
  int64_t width = ceil_div(is_across ? 1 : plan.reduces ? columns : std::min(columns, STRETCH), LANES<T>) * LANES<T>;
  int64_t stretches = ceil_div(columns, width), tasks = rows * stretches;
  for (int64_t place = 0; place < plan.step_count; place++) room += Machine<T>::room(plan.steps()[place], lines * width);
  threads = team_for(std::min(rows * columns * lines / WORK_PER_THREAD, tasks), threads);

  bool done = true;
#pragma omp parallel num_threads(threads) if (threads > 1) reduction(&& : done)
  {
    Scratch<T> scratch(room);
    if ((done = scratch.data != nullptr)) {
      Machine<T> machine(plan, data, constants, scratch.data, lines * width);
#pragma omp for schedule(static) nowait
      for (int64_t task = 0; task < tasks; task++) {
        int64_t column = task % stretches * width;
        machine.run(task / stretches, column, std::min(width, columns - column));
      }
    }
  }
  return done;
}

}  // namespace

// Returns false if memory ran out.
extern "C" bool run(const Plan* plan, char* const* data, const void* constants, int threads) {
  return run_typed<Wide>(*plan, data, constants, threads);
}
