#include <vector>

#include "kernels/kernels.hpp"

namespace rankmesh {

extern const Kernels baseline_kernels;
#if defined(__x86_64__)
extern const Kernels avx2_kernels;
#endif

std::span<const Kernels* const> usable_kernels() {
  static const std::vector<const Kernels*> usable = [] {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    __builtin_cpu_init();
    // Every processor with these two has the F16C conversions as well.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back(&avx2_kernels);
    }
#endif
    found.push_back(&baseline_kernels);
    return found;
  }();
  return usable;
}

const Kernels& kernels = *usable_kernels().front();

#if defined(__x86_64__)
const bool streams_slowly = __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
                            __builtin_cpu_is("cooperlake");
#else
const bool streams_slowly = false;
#endif

}  // namespace rankmesh
