// Loads each input as it is, and again with its checksum repaired, which lets mutations reach the numbers.
// A refused file must change nothing. An accepted one must leave an optimizer that can take a step.

#include <cstdlib>
#include <cstring>

#include "../cpp/temporary_folder.hpp"
#include "../cpp/version_1.hpp"

namespace {

using thalweg::test::SavedRun;

/// Something of each kind that a file holds.
std::vector<double> observe(SavedRun& run) {
  std::vector<double> seen = run.weights;
  for (std::size_t group = 0; group < run.rules.size(); ++group) {
    const char* name = name_of(run.rules[group]);
    seen.push_back(run.optimizer.lr(group));
    seen.push_back(run.optimizer.state(name, "step")[0]);
    seen.push_back(run.optimizer.state(name, state_of(run.rules[group])[0].name)[0]);
  }
  for (const std::int64_t count : {run.optimizer.steps(), run.optimizer.skipped_steps(), run.ema.samples()}) {
    seen.push_back(static_cast<double>(count));
  }
  return seen;
}

void load(std::string_view bytes) {
  static const thalweg::test::TemporaryFolder folder;
  static auto run = std::make_unique<SavedRun>();
  static const std::vector<double> fresh = observe(*run);
  try {
    run->optimizer.load(folder.write("input", bytes), thalweg::Optimizer::Contents::state_and_weights);
  } catch (const std::runtime_error&) {
    if (observe(*run) != fresh) {
      std::abort();
    }
    return;
  }
  run->train(1);
  observe(*run);
  run = std::make_unique<SavedRun>();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string bytes(data, data + size);
  load(bytes);
  load(thalweg::test::repaired(bytes));
  return 0;
}
