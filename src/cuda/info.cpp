#include "thalweg/info.hpp"

#include "cuda/gpu.hpp"
#include "plan/message.hpp"

namespace thalweg {

CudaInfo cuda_info() {
  CudaInfo info;
  const auto or_reason = [](const auto& describe) -> std::string {
    try {
      return describe();
    } catch (const std::runtime_error& error) {
      return message("none: ", error.what());
    }
  };
  const auto describe = [](const cuda::Nvrtc& nvrtc) {
    return message(nvrtc.release().text(), " (", nvrtc.path(), ")");
  };
  std::vector<cuda::Card> cards;
  info.driver = or_reason([&] {
    const cuda::Driver& api = cuda::driver();
    int count = 0;
    api.check(api.device_count(&count), "counting devices");
    for (int index = 0; index < count; ++index) {
      cards.emplace_back(index);
    }
    return "for CUDA " + api.release.text();
  });
  // With no GPU, say what a recent one would get.
  info.nvrtc = or_reason([&] {
    return describe(cards.empty() ? cuda::Nvrtc::find({99, 0}, 90)
                                  : cuda::Nvrtc::find(cuda::driver().release, cards.front().capability));
  });
  for (const cuda::Card& card : cards) {
    CudaInfo::Gpu& gpu = info.devices.emplace_back(CudaInfo::Gpu{card.name, card.capability, {}});
    try {
      static_cast<void>(cuda::Nvrtc::find(cuda::driver().release, card.capability));
    } catch (const std::runtime_error& error) {
      gpu.problem = error.what();
    }
  }
  return info;
}

int cuda_device_count() {
  int count = 0;
  for (const CudaInfo::Gpu& gpu : cuda_info().devices) {
    if (!gpu.problem.empty()) {
      break;
    }
    ++count;
  }
  return count;
}

}  // namespace thalweg
