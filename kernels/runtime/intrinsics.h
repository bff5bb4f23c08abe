// The x86 intrinsics that the kernels use. GCC takes longer over all of immintrin.h than over a kernel, so the releases
// whose headers are known read only some of its parts.
#pragma once

#if defined(__AVX2__) && defined(__GNUC__) && !defined(__clang__) && __GNUC__ <= 15
#define _IMMINTRIN_H_INCLUDED
#include <smmintrin.h>

#include <avxintrin.h>

#include <avx2intrin.h>
#include <fmaintrin.h>
#if defined(__AVX512F__)
#include <avx512fintrin.h>
#endif
#endif
