#include "cuda/gpu.hpp"

#include <array>
#include <future>
#include <limits>
#include <mutex>

#include "plan/message.hpp"

namespace thalweg::cuda {
namespace {

/// What all threads share. It is never destroyed, since an engine may outlive static objects.
struct Registry {
  std::mutex mutex;
  std::map<int, void*> contexts;           ///< By device.
  std::map<unsigned long long, Gpu> gpus;  ///< By the context's number, which cudaDeviceReset changes.

  std::mutex compiling;
  std::map<std::pair<int, Source>, std::string> images;  ///< By compute capability.
};

Registry& registry() {
  static auto* const all = new Registry;
  return *all;
}

}  // namespace

Card::Card(int index) {
  const Driver& api = driver();
  int count = 0;
  api.check(api.device_count(&count), "counting devices");
  if (index >= count) {
    throw std::runtime_error(message("there is no cuda:", index, "; the driver shows ", count, " devices"));
  }
  api.check(api.device(&handle, index), "opening a device");
  std::array<char, 256> text{};
  api.check(api.device_name(text.data(), text.size(), handle), "reading a device's name");
  name = text.data();
  for (const int attribute : {Driver::compute_capability_major, Driver::compute_capability_minor}) {
    int digit = 0;
    api.check(api.attribute(&digit, attribute, handle), "reading a device's compute capability");
    capability = 10 * capability + digit;
  }
}

Gpu& Gpu::of(int device) {
  const Driver& api = driver();
  const std::scoped_lock lock(registry().mutex);
  void*& context = registry().contexts[device];
  unsigned long long id = 0;
  if (context == nullptr || api.context_id(context, &id) != 0) {
    api.check(api.retain_context(&context, Card(device).handle), "opening a device's context");
    api.check(api.context_id(context, &id), "reading a context's number");
  }
  auto& gpus = registry().gpus;
  return (gpus.contains(id) ? gpus.find(id) : gpus.try_emplace(id, Card(device), context).first)->second;
}

Gpu::Current::Current(const Gpu& gpu) {
  driver().check(driver().push_context(gpu.context_), "choosing a device");
}

Gpu::Current::~Current() {
  void* popped = nullptr;
  driver().pop_context(&popped);
}

const Nvrtc& Gpu::nvrtc() {
  if (!nvrtc_) {
    nvrtc_ = Nvrtc::find(driver().release, card_.capability);
  }
  return *nvrtc_;
}

bool Gpu::takes_large_arguments() {
  const std::scoped_lock lock(registry().compiling);
  return card_.capability >= 70 && std::min(driver().release, nvrtc().release()) >= Release{12, 1};
}

std::vector<Kernel> Gpu::load(std::span<const Source> sources) {
  const std::scoped_lock lock(registry().compiling);
  auto& images = registry().images;
  std::map<Source, std::future<std::string>> compiling;
  for (const Source& source : sources) {
    if (!images.contains({card_.capability, source}) && !compiling.contains(source)) {
      compiling[source] = std::async(std::launch::async, &Nvrtc::compile, &nvrtc(), source, card_.capability);
    }
  }
  for (auto& [source, image] : compiling) {
    images.emplace(std::pair(card_.capability, source), image.get());
  }

  const Driver& api = driver();
  const Current current(*this);
  const DespiteCapture allowed;
  std::vector<Kernel> kernels;
  for (const Source& source : sources) {
    Kernel& kernel = kernels_[source];
    if (kernel == nullptr) {
      void* module = nullptr;
      api.check(api.load_module(&module, images.at({card_.capability, source}).data()), "loading a kernel");
      api.check(api.get_function(&kernel, module, source.name.c_str()), "finding a kernel");
    }
    kernels.push_back(kernel);
  }
  return kernels;
}

void Gpu::launch(Kernel kernel, std::int64_t blocks, int threads, void* stream, const void* argument) const {
  if (blocks > std::numeric_limits<std::int32_t>::max()) {
    throw std::runtime_error("the work needs more than 2^31 - 1 CUDA blocks in one launch");
  }
  const Current current(*this);
  void* address = const_cast<void*>(argument);
  driver().check(driver().launch(kernel, static_cast<unsigned>(blocks), 1, 1, threads, 1, 1, 0, stream,
                                 &address, nullptr),
                 "launching a kernel");
}

}  // namespace thalweg::cuda
