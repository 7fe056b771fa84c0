#include <atomic>
#include <cstdlib>

#include "cpu/loops.hpp"
#include "plan/message.hpp"
#include "thalweg/info.hpp"

namespace thalweg {
namespace cpu {

// loops/table.cpp defines one of these each time it is compiled.
extern const Loops baseline_loops, avx2_loops, avx512_loops;

namespace {

struct InstructionSet {
  const char* name;
  const Loops* loops;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets{{"baseline", &baseline_loops}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2")) {  // Every such processor has F16C.
    sets.push_back({"avx2", &avx2_loops});
  }
#if defined(THALWEG_HAS_AVX512)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &avx512_loops});
  }
#endif
#elif defined(__aarch64__)
  sets.push_back({"neon", &baseline_loops});  // NEON is part of AArch64's baseline.
#endif
  return sets;
}

const std::vector<InstructionSet>& available() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const InstructionSet* find(std::string_view name, const char* what) {
  std::string names;
  for (const InstructionSet& set : available()) {
    if (set.name == name) {
      return &set;
    }
    names += message(names.empty() ? "" : ", ", set.name);
  }
  refuse(what, " is \"", name, "\"; on this processor it must be one of: ", names);
}

std::atomic<const InstructionSet*>& chosen() {
  static std::atomic<const InstructionSet*> set = [] {
    const char* name = std::getenv("THALWEG_ISA");
    return name != nullptr && *name != '\0' ? find(name, "THALWEG_ISA") : &available().back();
  }();
  return set;
}

}  // namespace

const Loops& loops() { return *chosen().load()->loops; }

}  // namespace cpu

const char* version() { return THALWEG_VERSION; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : cpu::available()) {
    names.emplace_back(set.name);
  }
  return names;
}

std::string instruction_set() { return cpu::chosen().load()->name; }

void set_instruction_set(std::string_view name) { cpu::chosen() = cpu::find(name, "the instruction set"); }

}  // namespace thalweg
