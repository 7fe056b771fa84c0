#include "cuda/memory.hpp"

#include <mutex>
#include <span>
#include <utility>

#include "cuda/gpu.hpp"

namespace thalweg::cuda {
namespace {

/// Holds back `waiting` until all that is now queued on `working` has run.
void order(const Queue& working, const Queue& waiting) {
  const Driver& api = driver();
  const Gpu::Current first(Gpu::of(working.device));
  void* event = nullptr;
  api.check(api.create_event(&event, Driver::without_timing), "creating an event");
  const std::unique_ptr<void, decltype(api.destroy_event)> owner(event, api.destroy_event);
  api.check(api.record_event(event, working.stream), "recording an event");
  const Gpu::Current second(Gpu::of(waiting.device));
  api.check(api.wait_event(waiting.stream, event, 0), "ordering streams");
}

}  // namespace

Memory allocate(int device, std::size_t bytes, Residence residence) {
  const Driver& api = driver();
  const Gpu& gpu = Gpu::of(device);
  const Gpu::Current current(gpu);
  const Gpu::DespiteCapture allowed;
  const bool host = residence == Residence::pinned_host;
  void* memory = nullptr;
  api.check(
      host ? api.allocate_host(&memory, bytes, Driver::portable_and_mapped) : api.allocate(&memory, bytes),
      "allocating memory");
  // Freeing fails only once the driver has shut down or the context is broken, and every later call reports
  // the latter.
  return {memory, [&api, context = gpu.context(), host](void* unused) mutable {
            if (api.push_context(context) == 0) {
              const Gpu::DespiteCapture allowed_again;
              (host ? api.free_host : api.free)(unused);
              api.pop_context(&context);
            }
          }};
}

std::int64_t* new_pinned_counter(int device) {
  static std::mutex mutex;
  static std::map<const Gpu*, std::span<std::int64_t>> unused;
  const Gpu* gpu = &Gpu::of(device);
  const std::scoped_lock lock(mutex);
  std::span<std::int64_t>& rest = unused[gpu];
  if (rest.empty()) {
    constexpr std::size_t count = 512;
    Memory page = allocate(device, count * sizeof(std::int64_t), Residence::pinned_host);
    rest = {static_cast<std::int64_t*>(page.release()), count};
  }
  rest.front() = 0;
  return std::exchange(rest, rest.subspan(1)).data();
}

void copy(void* to, Device to_device, const void* from, Device from_device, std::size_t bytes,
          const Execution& execution) {
  const Driver& api = driver();
  const Queue source((from_device.is_cuda() ? from_device : to_device).index, execution);
  const Queue target((to_device.is_cuda() ? to_device : from_device).index, execution);
  const Gpu& gpu = Gpu::of(source.device);
  const Gpu::Current current(gpu);
  if (source.device != target.device) {
    order(target, source);  // The target's stream may still be reading the old value.
    // With no peer access, a plain copy cannot reach memory that is mapped to one GPU, as PyTorch's is under
    // expandable_segments.
    api.check(
        api.copy_between(to, Gpu::of(target.device).context(), from, gpu.context(), bytes, source.stream),
        "copying between GPUs");
    order(source, target);
    return;
  }
  api.check(api.copy(to, from, bytes, source.stream), "copying");
  if (!to_device.is_cuda()) {
    api.check(api.synchronize(source.stream), "waiting for a copy");
  }
}

}  // namespace thalweg::cuda
