// How each dtype is loaded into the registers that carry a fold, and stored from them.
//
// Only vector.cpp includes this, once per instruction set. Everything is in an unnamed namespace so
// that the linker cannot hand an AVX2 function to the baseline.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "platform/system.hpp"

namespace rankmesh {
namespace {

#if defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * lanes)));
};
template <class T, int lanes = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, lanes>::type;

// A format has `kLanes` elements in an `In`, widens them to a `Carry`, and narrows that to an
// `Out`.
template <class T>
struct Plain {
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  using In = Vector<T>;
  using Carry = In;
  using Out = In;
  static Carry widen(In x) { return x; }
  static Out narrow(Carry x) { return x; }
};

// NumPy takes any non-zero byte for true.
struct Boolean : Plain<u8> {
  static Carry widen(In x) { return Carry(x != 0) & 1; }
};

template <class T, bool boolean = false>
struct AsDouble {
  static constexpr int kLanes = kVectorBytes / sizeof(double);
  using In = Vector<T, kLanes>;
  using Carry = Vector<double>;
  using Out = Carry;
  static Carry widen(In x) { return __builtin_convertvector(boolean ? In(x != 0) & 1 : x, Carry); }
  static Out narrow(Carry x) { return x; }
};

struct Float16 {
  static constexpr int kLanes = kVectorBytes / sizeof(float);
  using In = Vector<u16, kLanes>;
  using Carry = Vector<float>;
  using Out = In;
  using Bits = Vector<i32>;

  static Bits extend(In x) {
#if defined(__AVX2__)
    return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
    return __builtin_convertvector(x, Bits);
#endif
  }
  static Out truncate(Bits x) {
#if defined(__AVX2__)
    const __m256i all = __m256i(x);
    return Out(_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
#else
    return __builtin_convertvector(x, Out);
#endif
  }

#if defined(__F16C__)
  static Carry widen(In x) { return Carry(_mm256_cvtph_ps(__m128i(x))); }
  static Out narrow(Carry x) { return Out(_mm256_cvtps_ph(__m256(x), _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__aarch64__)
  static Carry widen(In x) { return Carry(vcvt_f32_f16(float16x4_t(x))); }
  static Out narrow(Carry x) { return Out(vcvt_f16_f32(float32x4_t(x))); }
#else
  static constexpr i32 kRebias = (127 - 15) << 23;
  static constexpr i32 kInfinity = 0x7f800000;

  static Carry widen(In x) {
    const Bits half = extend(x);
    const Bits magnitude = half & 0x7fff;
    Bits bits = (magnitude << 13) + kRebias;
    bits = magnitude >= 0x7c00 ? bits | kInfinity : bits;
    bits = magnitude < 0x400 ? Bits(__builtin_convertvector(magnitude, Carry) * 0x1p-24f) : bits;
    return Carry(half >= 0x8000 ? bits | INT32_MIN : bits);
  }
  static Out narrow(Carry x) {
    const Bits magnitude = Bits(x) & INT32_MAX;
    Bits half = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // One half's last place is 2^-24, so adding it rounds to a whole number of subnormal steps.
    half = magnitude < 0x38800000 ? Bits(Carry(magnitude) + 0.5f) - 0x3f000000 : half;
    half = half > 0x7c00 ? Bits{} + 0x7c00 : half;
    half = magnitude > kInfinity ? ((magnitude >> 13) & 0x3ff) | 0x7e00 : half;
    return truncate(half | ((Bits(x) >> 16) & 0x8000));
  }
#endif
};

// Each 32-bit lane holds two elements, which are folded one after the other with no shuffling.
struct BFloat16 {
  static constexpr int kLanes = kVectorBytes / 2;
  using In = Vector<u32>;
  using Carry = Vector<float>;
  using Out = In;

  static Carry widen_low(In x) { return Carry(x << 16); }
  static Carry widen(In x) { return Carry(x & 0xffff0000); }
  static Out narrow(Carry low, Carry high) {
    return rounded(low) >> 16 | (rounded(high) & 0xffff0000);
  }
  // To nearest even, in the top half.
  static In rounded(Carry x) {
    const In bits = In(x);
    return x != x ? (bits & 0x80000000) | 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
  }
};

template <class T>
struct Complex {
  T re, im;

  static constexpr int kLanes = 1;
  using In = Complex;
  using Carry = Complex;
  using Out = Complex;
  static Carry widen(In x) { return x; }
  static Out narrow(Carry x) { return x; }
  bool is_nan() const { return re != re || im != im; }
};

}  // namespace
}  // namespace rankmesh
