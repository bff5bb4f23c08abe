// bfloat16 terms two at a time, with the bits of two fused multiply-adds, where one instruction takes them that fast.
#pragma once

#include "../runtime/storage.h"

#if defined(__AVX512BW__) && (defined(__clang__) || __GNUC__ >= 10)
#define HAS_PAIRS 1
#include <cpuid.h>

// Two terms, with the earlier one in the upper half, which the instruction takes first. Or the bits of their sum.
using Pair = uint32_t;
using Halves = Vector<uint16_t>;

INLINE Vector<Pair> fused(Vector<Pair> a, Vector<Pair> b, Vector<Pair> sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// Intel's processors have the instruction too, and take longer over it than over two multiply-adds.
inline bool takes_pairs() {
  static const bool verdict = [] {
    unsigned features = 0, vendor = 0, unused;
    __get_cpuid(0, &unused, &vendor, &unused, &unused);
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    if (vendor != signature_AMD_ebx || !(features >> 5 & 1)) return false;
    auto upper = [](Vector<Pair> x) { return bits_as<Vector<float>>(x & 0xFFFF0000); };
    Vector<Pair> state, sums = {};
    Vector<float> wanted = {};
    for (int i = 0; i < LANES<Pair>; i++) state[i] = i;
    auto draw = [&] { return state = state * 1664525 + 1013904223, state ^ state >> 16; };
    for (int step = 0; step < 256; step++) {  // of either sign, from 2^-7 to 2^9
      auto a = (draw() & 0x87FF87FF) + 0x3C003C00, b = (draw() & 0x87FF87FF) + 0x3C003C00;
      wanted = fused(upper(a << 16), upper(b << 16), fused(upper(a), upper(b), wanted));
      sums = fused(a, b, sums);
      if (std::memcmp(&sums, &wanted, sizeof sums)) return false;
    }
    return true;
  }();
  return verdict;
}

// The instruction flushes subnormals. With factors of 0, or from 2^-56 up to 2^63, no product or sum is one.
class PairReader {
  static constexpr uint16_t LEAST = (127 - 56) << 7, SPAN = (56 + 63) << 7;
  Halves farthest = {};

 public:
  // With zeros after `count` terms.
  INLINE Vector<Pair> read(const BFloat16* from, int64_t count) {
    Halves terms = {};
    if (count >= LANES<uint16_t>) terms = load<uint16_t>(from);
    else std::memcpy(&terms, from, count * sizeof *from);
    Halves magnitudes = terms & 0x7FFF, distances = magnitudes == 0 ? Halves{} : magnitudes - LEAST;
    farthest = farthest > distances ? farthest : distances;
    auto pairs = bits_as<Vector<Pair>>(terms);
    return pairs << 16 | pairs >> 16;
  }

  // As `pack_panel`, for columns that are dense along k. The last one fills the panel's width.
  INLINE void pack(Pair* panel, int64_t width, const BFloat16* from, int64_t stride, int64_t terms, int64_t columns) {
    constexpr int N = LANES<Pair>;
    for (int64_t c = 0; c < width; c += N) {
      const BFloat16* starts[N];
      for (int i = 0; i < N; i++) starts[i] = from + std::min(c + i, columns - 1) * stride;
      for (int64_t k = 0; k < terms; k += 2 * N) {
        Vector<Pair> block[N];
        if (k + 2 * N <= terms) {
          UNROLL for (int i = 0; i < N; i++) block[i] = read(starts[i] + k, 2 * N);
          UNROLL for (int i = 0; i < N; i++) __builtin_prefetch(starts[i] + k + width * stride, 0, 2);
        } else {
          UNROLL for (int i = 0; i < N; i++) block[i] = read(starts[i] + k, terms - k);
        }
        transpose<Pair>(block);
        UNROLL for (int i = 0; i < N; i++) {
          if (k + 2 * i < terms) store(panel + (k / 2 + i) * width + c, block[i]);
        }
      }
    }
  }

  bool were_all_in_range() const { return !any(farthest >= SPAN); }
};
#endif
