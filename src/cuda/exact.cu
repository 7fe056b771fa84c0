#include "cuda/runtime.cuh"

namespace thalweg::cuda {

void launch(const Queue& queue, std::int64_t blocks, ExactKernel kernel) {
  std::visit([&](const auto* chosen) { launch_one(queue, blocks, chosen); }, kernel);
}

}  // namespace thalweg::cuda
