// The arithmetic of `exact_sum` in op.py, with a sum of its own in each lane of a vector.
#pragma once

#include "../matmul/panel.h"
#include "../pointwise/lanes.h"

namespace bi_compile {

// `top` and the result are the bits of a magnitude. Those are in the order of the magnitudes, with NaN last.
INLINE Vector<int32_t> larger_magnitude(Vector<int32_t> top, Vector<float> x) {
  auto bits = bits_as<Vector<int32_t>>(magnitude(x));
  return bits > top ? bits : top;
}

// Of term(i) for i < count. Each term is asked for twice: once for the grid, and once to be added.
template <class Term>
INLINE Vector<float> lane_sums(int64_t count, Term term, bool mean = false) {
  using Real = Vector<float>;
  using Whole = Vector<int32_t>;
  using Wrapping = Vector<uint32_t>;
  using Total = Vector<double, LANES<float>>;
  constexpr int32_t INFINITE = 0x7f800000;
  constexpr int64_t RUN = 2048;  // so many parts of 19 bits fit 32

  Whole top = {};
  for (int64_t i = 0; i < count; i++) top = larger_magnitude(top, term(i));
  Whole exponent = top >> 23;
  exponent = exponent < 1 ? splat(1) : exponent > 253 ? splat(253) : exponent;

  // A term on its grid has up to 37 bits. Adding a shifter rounds each of two parts, and leaves it in the last bits:
  // `upper` has a last place of 2^-17, and `lower` one of 2^-35. Their sum, less the high part, is exact.
  const Real inverse = bits_as<Real>((254 - exponent) << 23), upper = splat(0x1.8p6f), lower = splat(0x1.8p-12f);
  Total highs = {}, lows = {};
  for (int64_t first = 0; first < count; first += RUN) {
    int64_t end = std::min(first + RUN, count);
    Wrapping high_run = bits_as<Wrapping>(upper) * uint32_t(first - end);
    Wrapping low_run = bits_as<Wrapping>(lower) * uint32_t(first - end);
    auto parts = [&](int64_t i) {
      Real value = term(i), high = ::fused(value, inverse, upper), low = ::fused(value, inverse, upper + lower - high);
      return std::pair(bits_as<Wrapping>(high), bits_as<Wrapping>(low));
    };
    int64_t i = first;
    for (; i + 1 < end; i += 2) {  // an addition may take two cycles
      auto one = parts(i), other = parts(i + 1);
      high_run += one.first + other.first, low_run += one.second + other.second;
    }
    if (i < end) high_run += parts(i).first, low_run += parts(i).second;
    highs += __builtin_convertvector(bits_as<Whole>(high_run), Total);
    lows += __builtin_convertvector(bits_as<Whole>(low_run), Total);
  }
  Real sums = __builtin_convertvector(highs * 0x1p18 + lows, Real) * 0x1p-35f + 0.0f;
  sums = (mean ? sums / float(count) : sums) * bits_as<Real>(exponent << 23);
  if (!any(top >= INFINITE)) return sums;

  Real special = {};
  for (int64_t i = 0; i < count; i++) special += magnitude(term(i)) < INFINITY ? Real{} : term(i);
  return top >= INFINITE ? special : sums;
}

}  // namespace bi_compile
