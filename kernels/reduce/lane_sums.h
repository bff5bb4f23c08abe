// The arithmetic of `exact_sum` in op.py, with a sum of its own in each lane of a vector.
#pragma once

#include "../matmul/panel.h"
#include "../pointwise/lanes.h"

namespace bi_compile {

// Of term(i) for i < count. Each is asked for twice: once for the grid, and once to be added.
template <class Term>
INLINE Vector<float> lane_sums(int64_t count, Term term, bool mean = false) {
  using Real = Vector<float>;
  using Whole = Vector<int32_t>;
  using Wrapping = Vector<uint32_t>;
  using Total = Vector<double, LANES<float>>;
  constexpr int32_t INFINITE = 0x7f800000;
  constexpr int64_t RUN = 2048;  // so many parts of 19 bits fit 32

  Whole top = {};
  for (int64_t i = 0; i < count; i++) {
    auto bits = bits_as<Whole>(magnitude(term(i)));
    top = bits > top ? bits : top;
  }
  Whole exponent = top >> 23;
  exponent = exponent < 1 ? splat(1) : exponent > 253 ? splat(253) : exponent;

  // A term on its grid has up to 37 bits. Adding `shifter` rounds each of two parts, and leaves it in the last bits.
  const Real inverse = bits_as<Real>((254 - exponent) << 23), shifter = splat(0x1.8p23f);
  Total highs = {}, lows = {};
  for (int64_t first = 0; first < count; first += RUN) {
    int64_t end = std::min(first + RUN, count);
    Wrapping high_run = bits_as<Wrapping>(shifter) * uint32_t(first - end), low_run = high_run;
    for (int64_t i = first; i < end; i++) {
      Real scaled = term(i) * inverse, high = ::fused(scaled, splat(0x1p17f), shifter);
      Real low = ::fused(::fused(scaled, splat(0x1p17f), shifter - high), splat(0x1p18f), shifter);
      high_run += bits_as<Wrapping>(high), low_run += bits_as<Wrapping>(low);
    }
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
