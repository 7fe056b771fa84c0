// Checks that every rule, in every storage, gives the bits of one thread with the baseline instructions. It
// needs no test framework, so that it builds on a GPU machine with no network. A GPU has a kernel to compile
// for each pair, so they can be shared among several processes.
//
//   thalweg_every_rule cpu|cuda [SHARE SHARES]

#include <algorithm>
#include <cstdio>

#include "rule_table.hpp"
#include "trial.hpp"

namespace thalweg::test {
namespace {

bool takes_sums(const Rule& rule) {
  return std::ranges::count(slots_of(rule, {}), Slot::Role::summary, &Slot::role) > 0;
}

double share_that_differs(const std::vector<double>& a, const std::vector<double>& b, double tolerance) {
  double count = 0;
  for (std::size_t i = 0; i < b.size(); ++i) {
    count += std::abs(a.at(i) - b[i]) <= tolerance * std::abs(b[i]) + 1e-9 ? 0 : 1;
  }
  return count / static_cast<double>(b.size());
}

bool agrees(const Rule& rule, Precision storage, Device device, bool every_layout) {
  const std::string best = instruction_set();
  set_instruction_set("baseline");
  const auto expected = trial(rule, storage, {}, 1, every_layout);
  set_instruction_set(best);
  const auto actual = trial(rule, storage, device, 3, every_layout);
  if (device.is_cuda() && takes_sums(rule)) {
    // A GPU adds in another order, and a last bit may then tip a rounding.
    return share_that_differs(actual, expected, 1e-5) < 0.01 &&
           share_that_differs(actual, expected, 0.3) == 0;
  }
  return same_bits(actual, expected);
}

bool all_agree(Device device, std::size_t share, std::size_t shares) {
  int passed = 0;
  int failed = 0;
  for (std::size_t f = 0; f < forms().size(); ++f) {
    for (std::size_t s = 0; s < storages.size(); ++s) {
      const Form& form = forms()[f];
      if ((form.rule.index() * storages.size() + s + form.rule.index()) % shares != share) {
        continue;  // A rule's forms stay together, since many have one kernel.
      }
      // Layouts know nothing of rules, and each has a kernel to compile. A few pairs try them all.
      if (agrees(form.rule, storages[s], device, !device.is_cuda() || (f + s) % 14 == 0)) {
        ++passed;
      } else {
        ++failed;
        std::printf("%s differs in storage %zu\n", form.name, s);
      }
    }
  }
  std::printf("%d pairs of rule and storage agree, and %d differ\n", passed, failed);
  return passed > 0 && failed == 0;
}

}  // namespace
}  // namespace thalweg::test

int main(int count, char** given) try {
  const std::vector<std::string> arguments(given + 1, given + count);
  const auto device = arguments.at(0) == "cpu" ? thalweg::Device{} : thalweg::Device::cuda();
  if (device.index >= thalweg::cuda_device_count()) {
    std::puts("no GPU, or no NVRTC");
    return 77;
  }
  const bool whole = arguments.size() == 1;
  return thalweg::test::all_agree(device, whole ? 0 : std::stoul(arguments.at(1)),
                                  whole ? 1 : std::stoul(arguments.at(2)))
             ? 0
             : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
