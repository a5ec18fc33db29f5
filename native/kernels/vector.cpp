// The kernels, compiled once per instruction set under the name RANKMESH_KERNELS.
#include "kernels/copies.hpp"
#include "kernels/formats.hpp"
#include "kernels/kernels.hpp"

namespace rankmesh {
namespace {

float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }

// An operation combines two carries, and may finish the last one.
struct Operator {
  template <class V>
  static V finish(V x, int) {
    return x;
  }
};

struct Sum : Operator {
  template <class V>
  static V combine(V a, V b) {
    return a + b;
  }
  template <class T>
  static Complex<T> combine(Complex<T> a, Complex<T> b) {
    return {a.re + b.re, a.im + b.im};
  }
};

struct Mean : Sum {
  template <class V>
  static V finish(V x, int count) {
    return x / static_cast<std::remove_reference_t<decltype(x[0])>>(count);
  }
  // NumPy divides by count + 0j, which scales by the reciprocal.
  template <class T>
  static Complex<T> finish(Complex<T> x, int count) {
    const T scale = T(1) / T(count);
    return {(x.re + x.im * T(0)) * scale, (x.im - x.re * T(0)) * scale};
  }
};

struct Prod : Operator {
  template <class V>
  static V combine(V a, V b) {
    return a * b;
  }
  // Fused as in NumPy's vector loops, and explicitly, so that every CPU gives the same bits.
  template <class T>
  static Complex<T> combine(Complex<T> a, Complex<T> b) {
    return {fused(a.re, b.re, -(a.im * b.im)), fused(a.re, b.im, a.im * b.re)};
  }
};

// A NaN on either side wins. Complex numbers are ordered by real part, then imaginary.
template <bool largest>
struct Extreme : Operator {
  template <class V>
  static V combine(V a, V b) {
    return ((largest ? a > b : a < b) | (a != a)) ? a : b;
  }
  template <class T>
  static Complex<T> combine(Complex<T> a, Complex<T> b) {
    if (a.is_nan() || b.is_nan()) return a.is_nan() ? a : b;
    const Complex<T> high = largest ? a : b, low = largest ? b : a;
    return high.re > low.re || (high.re == low.re && high.im >= low.im) ? a : b;
  }
};

template <Op op>
struct Bitwise : Operator {
  template <class V>
  static V combine(V a, V b) {
    return op == Op::bit_and ? a & b : op == Op::bit_or ? a | b : a ^ b;
  }
};

// Folds one register's worth, or its first `lanes` elements.
template <class Format, class Operation>
[[gnu::always_inline]] inline void fold_lanes(char* out, const char* const* sources,
                                              int source_count, i64 offset, i64 lanes) {
  const auto folded = [&](auto widen) __attribute__((always_inline)) {
    const auto load = [&](int source) __attribute__((always_inline)) {
      typename Format::In in{};
      __builtin_memcpy(&in, sources[source] + offset, lanes * (sizeof in / Format::kLanes));
      return widen(in);
    };
    auto carry = load(0);
    for (int source = 1; source < source_count; ++source) {
      carry = Operation::combine(carry, load(source));
    }
    return Operation::finish(carry, source_count);
  };
  typename Format::Out result;
  if constexpr (requires { Format::widen_low; }) {
    result = Format::narrow(folded(Format::widen_low), folded(Format::widen));
  } else {
    result = Format::narrow(folded(Format::widen));
  }
  __builtin_memcpy(out, &result, lanes * (sizeof result / Format::kLanes));
}

// With many sources, several registers at a time: that hides each addition's latency, and uses a
// source's cache line up before the others push it out.
constexpr int kRegisters = 4;

template <class Format, class Operation>
[[gnu::always_inline]] inline void fold_registers(char* out, const char* const* sources,
                                                  int source_count, i64 offset) {
  using In = typename Format::In;
  const auto folded = [&](auto widen) __attribute__((always_inline)) {
    const auto load = [&](int source, int index) __attribute__((always_inline)) {
      In in;
      __builtin_memcpy(&in, sources[source] + offset + index * sizeof in, sizeof in);
      return widen(in);
    };
    struct {
      decltype(load(0, 0)) at[kRegisters];
    } carry;
#pragma GCC unroll 4
    for (int index = 0; index < kRegisters; ++index) carry.at[index] = load(0, index);
    for (int source = 1; source < source_count; ++source) {
      // There are more runs than the processor follows by itself.
      __builtin_prefetch(sources[source] + offset + 4 * kLine);
      __builtin_prefetch(sources[source] + offset + 5 * kLine);
#pragma GCC unroll 4
      for (int index = 0; index < kRegisters; ++index) {
        carry.at[index] = Operation::combine(carry.at[index], load(source, index));
      }
    }
    return carry;
  };
  const auto finished = [&](auto carry) { return Operation::finish(carry, source_count); };
  typename Format::Out results[kRegisters];
  const auto high = folded(Format::widen);
  if constexpr (requires { Format::widen_low; }) {
    const auto low = folded(Format::widen_low);
    for (int index = 0; index < kRegisters; ++index) {
      results[index] = Format::narrow(finished(low.at[index]), finished(high.at[index]));
    }
  } else {
    for (int index = 0; index < kRegisters; ++index) {
      results[index] = Format::narrow(finished(high.at[index]));
    }
  }
  __builtin_memcpy(out, results, sizeof results);
}

template <class Format, class Operation>
void fold(char* out, const char* const* sources, int source_count, i64 first, i64 count) {
  constexpr i64 kLanes = Format::kLanes;
  constexpr i64 kIn = sizeof(typename Format::In) / kLanes;
  constexpr i64 kOut = sizeof(typename Format::Out) / kLanes;
  i64 i = 0;
  if (source_count == 2) {
    const char* const pair[] = {sources[0], sources[1]};  // Local, so they stay in registers.
    for (; i + kLanes <= count; i += kLanes) {
      fold_lanes<Format, Operation>(out + i * kOut, pair, 2, (first + i) * kIn, kLanes);
    }
  }
  for (; i + kRegisters * kLanes <= count; i += kRegisters * kLanes) {
    fold_registers<Format, Operation>(out + i * kOut, sources, source_count, (first + i) * kIn);
  }
  for (; i + kLanes <= count; i += kLanes) {
    fold_lanes<Format, Operation>(out + i * kOut, sources, source_count, (first + i) * kIn, kLanes);
  }
  if (i < count) {
    fold_lanes<Format, Operation>(out + i * kOut, sources, source_count, (first + i) * kIn,
                                  (count - i) % kLanes);
  }
}

template <class Format>
Fold find_float(Op op) {
  switch (op) {
    case Op::sum:
      return fold<Format, Sum>;
    case Op::prod:
      return fold<Format, Prod>;
    case Op::min:
      return fold<Format, Extreme<false>>;
    case Op::max:
      return fold<Format, Extreme<true>>;
    case Op::mean:
      return fold<Format, Mean>;
    default:
      return nullptr;
  }
}

template <class T>
Fold find_complex(Op op) {
  if (op != Op::sum) return find_float<Complex<T>>(op);
  return [](char* out, const char* const* sources, int source_count, i64 first, i64 count) {
    fold<Plain<T>, Sum>(out, sources, source_count, 2 * first, 2 * count);
  };
}

template <class T>
Fold find_integer(Op op) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  switch (op) {
    case Op::sum:
      return fold<Wrapping, Sum>;
    case Op::prod:
      return fold<Wrapping, Prod>;
    case Op::min:
      return fold<Plain<T>, Extreme<false>>;
    case Op::max:
      return fold<Plain<T>, Extreme<true>>;
    case Op::mean:
      return fold<AsDouble<T>, Mean>;
    case Op::bit_and:
      return fold<Wrapping, Bitwise<Op::bit_and>>;
    case Op::bit_or:
      return fold<Wrapping, Bitwise<Op::bit_or>>;
    case Op::bit_xor:
      return fold<Wrapping, Bitwise<Op::bit_xor>>;
    default:
      return nullptr;
  }
}

Fold find_boolean(Op op) {
  switch (op) {
    case Op::sum:
    case Op::max:
    case Op::bit_or:
      return fold<Boolean, Bitwise<Op::bit_or>>;
    case Op::prod:
    case Op::min:
    case Op::bit_and:
      return fold<Boolean, Bitwise<Op::bit_and>>;
    case Op::bit_xor:
      return fold<Boolean, Bitwise<Op::bit_xor>>;
    case Op::mean:
      return fold<AsDouble<u8, true>, Mean>;
    default:
      return nullptr;
  }
}

Fold find_fold(Dtype dtype, Op op) {
  switch (dtype) {
    case Dtype::boolean:
      return find_boolean(op);
    case Dtype::int8:
      return find_integer<i8>(op);
    case Dtype::int16:
      return find_integer<std::int16_t>(op);
    case Dtype::int32:
      return find_integer<i32>(op);
    case Dtype::int64:
      return find_integer<i64>(op);
    case Dtype::uint8:
      return find_integer<u8>(op);
    case Dtype::uint16:
      return find_integer<u16>(op);
    case Dtype::uint32:
      return find_integer<u32>(op);
    case Dtype::uint64:
      return find_integer<u64>(op);
    case Dtype::float16:
      return find_float<Float16>(op);
    case Dtype::bfloat16:
      return find_float<BFloat16>(op);
    case Dtype::float32:
      return find_float<Plain<float>>(op);
    case Dtype::float64:
      return find_float<Plain<double>>(op);
    case Dtype::complex64:
      return find_complex<float>(op);
    case Dtype::complex128:
      return find_complex<double>(op);
    default:
      return nullptr;
  }
}

}  // namespace

#define RANKMESH_QUOTE(name) #name
#define RANKMESH_DEFINE(name)                                                \
  extern const Kernels name##_kernels {                                      \
    RANKMESH_QUOTE(name), find_fold, copy, stream, finish_stream, fused_copy \
  }
#define RANKMESH_EXPAND(name) RANKMESH_DEFINE(name)
RANKMESH_EXPAND(RANKMESH_KERNELS);

}  // namespace rankmesh
