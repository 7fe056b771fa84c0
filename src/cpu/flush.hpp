#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace thalweg::cpu {

/// While it lives, this thread treats subnormal numbers as zero. Moments decay into that range whenever a
/// gradient stays 0, and some processors are a hundred times slower there.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(mode()) { set_mode(saved_ | flush); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { set_mode(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t flush = 0x8040;  // MXCSR's flush-to-zero and denormals-are-zero
  static std::uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t flush = 1U << 24;  // FPCR's flush-to-zero
  static std::uint64_t mode() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode) : : "memory");
    return mode;
  }
  static void set_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "Thalweg builds for x86-64 and AArch64"
#endif

  std::uint64_t saved_;
};

/// Stands where a `FlushSubnormals` could, and changes nothing.
struct KeepSubnormals {};

}  // namespace thalweg::cpu
