// The driver's calls. Each refuses what the real one would: no context, another context's kernel or event, an
// unknown address, or a call that spoils a capture.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <span>
#include <stdexcept>
#include <utility>

#include "ptx.hpp"

namespace thalweg::mock_driver {
namespace {

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : otherwise;
}

struct Context {
  int device;
};

struct Module {
  Program program;
  const Context* context;
};

struct State {
  std::mutex mutex;
  std::array<Context, 2> contexts{{{0}, {1}}};
  std::deque<Module> modules;
  Memory memory;
  std::map<std::uint64_t, Memory::Extent> allocated;
  Counts counts{};
  Order order = static_cast<Order>(setting("MOCK_DRIVER_ORDER", 0));
  bool capturing = false;
  std::vector<Launch> captured;
};

/// Never destroyed, since engines may outlive static objects.
State& state() {
  static auto* const all = new State;
  return *all;
}

/// These have no destructors, for the same reason.
thread_local std::array<Context*, 16> context_stack;
thread_local std::size_t context_depth = 0;
thread_local int capture_mode = 0;
thread_local std::array<char, 512> last_error;

void require(bool condition, const char* fault) {
  if (!condition) {
    throw std::runtime_error(fault);
  }
}

Context& current() {
  require(context_depth > 0, "no context is current");
  return *context_stack.at(context_depth - 1);
}

/// Returns a status.
template <class Call>
int attempt(const Call& call) {
  const std::scoped_lock lock(state().mutex);
  try {
    call();
    return 0;
  } catch (const std::exception& error) {
    std::snprintf(last_error.data(), last_error.size(), "%s", error.what());
    return 999;
  }
}

void require_no_capture() {
  require(!state().capturing || capture_mode == 2, "not permitted during capture");
}

void execute(const Launch& launch) {
  try {
    run(launch, state().memory, state().order);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(launch.program->name + ": " + error.what());
  }
}

int allocate(void** memory, std::size_t bytes, bool on_host) {
  return attempt([&] {
    require_no_capture();
    const int device = current().device;
    require(bytes > 0 && posix_memalign(memory, 256, bytes) == 0, "out of memory, or an empty allocation");
    std::memset(*memory, 0xdb, bytes);
    const auto first = reinterpret_cast<std::uint64_t>(*memory);
    state().memory.add(
        state().allocated[first] = {first, first + bytes, on_host ? Memory::every_device : device});
    ++state().counts.allocations;
    state().counts.pinned_bytes += on_host ? static_cast<std::int64_t>(bytes) : 0;
  });
}

int release(void* memory) {
  return attempt([&] {
    require_no_capture();
    require(state().allocated.erase(reinterpret_cast<std::uint64_t>(memory)) == 1, "that was not allocated");
    state().memory.remove(reinterpret_cast<std::uint64_t>(memory));
    std::free(memory);
  });
}

/// Returns the devices of the two ends.
std::array<int, 2> copy(void* to, const void* from, std::size_t bytes) {
  current();
  require(!state().capturing, "the mock driver does not capture copies");
  const auto device_of = [&](const void* end) {
    const Memory::Extent extent = state().memory.find(reinterpret_cast<std::uint64_t>(end));
    require(extent.end == 0 || extent.holds(reinterpret_cast<std::uint64_t>(end), bytes),
            "a copy is out of bounds");
    return extent.device;
  };
  const std::array devices{device_of(to), device_of(from)};
  std::memmove(to, from, bytes);
  ++state().counts.copies;
  return devices;
}

}  // namespace

extern "C" {

Counts mock_driver_counts() { return std::exchange(state().counts, {}); }
void mock_driver_order(Order order) { state().order = order; }

void mock_driver_begin_capture() { state().capturing = true; }
void mock_driver_end_capture() { state().capturing = false; }
std::int64_t mock_driver_captured() { return std::ssize(state().captured); }

const char* mock_driver_replay(std::int64_t first, std::int64_t end) {
  const int status = attempt([&] {
    for (const Launch& launch : std::span(state().captured).subspan(first, end - first)) {
      execute(launch);
    }
  });
  return status == 0 ? nullptr : last_error.data();
}

bool mock_driver_is_pinned(const void* address) {
  const auto at = reinterpret_cast<std::uint64_t>(address);
  const std::scoped_lock lock(state().mutex);
  const auto after = state().allocated.upper_bound(at);
  return after != state().allocated.begin() && std::prev(after)->second.holds(at, 1) &&
         std::prev(after)->second.device == Memory::every_device;
}

void mock_driver_admit(const void* first, std::uint64_t bytes, int device) {
  const auto address = reinterpret_cast<std::uint64_t>(first);
  attempt([&] { state().memory.add({address, address + bytes, device}); });
}

void mock_driver_forget() {
  attempt([] {
    state().memory = {};
    for (const auto& [first, extent] : state().allocated) {
      state().memory.add(extent);
    }
  });
}

int cuDriverGetVersion(int* version) { return *version = setting("MOCK_DRIVER_VERSION", 14000), 0; }
int cuInit(unsigned /*flags*/) { return 0; }
/// NVRTC crashes if a driver lacks this.
int cuGetExportTable(const void** /*table*/, const void* /*id*/) { return 801; }
int cuGetErrorString(int /*status*/, const char** text) { return *text = last_error.data(), 0; }
int cuDeviceGetCount(int* count) { return *count = static_cast<int>(state().contexts.size()), 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int length, int /*device*/) {
  return std::snprintf(name, length, "Mock GPU"), 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  const int capability = setting("MOCK_DRIVER_CAPABILITY", 99);
  *value = attribute == 75 ? capability / 10 : capability % 10;
  return attempt([&] { require(attribute == 75 || attribute == 76, "an unknown attribute"); });
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  return attempt([&] { *context = &state().contexts.at(device); });
}
int cuCtxGetId(Context* context, unsigned long long* id) { return *id = context->device + 1, 0; }
int cuCtxPushCurrent_v2(Context* context) {
  return attempt([&] { context_stack.at(context_depth++) = context; });
}
int cuCtxPopCurrent_v2(Context** context) {
  return attempt([&] {
    *context = &current();
    --context_depth;
  });
}
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }

int cuModuleLoadData(Module** module, const char* image) {
  return attempt([&] {
    require_no_capture();
    require(image[0] != 0x7f, "the mock driver runs PTX, and this is machine code");
    *module = &state().modules.emplace_back(Module{parse(image), &current()});
  });
}

int cuModuleGetFunction(Module** function, Module* module, const char* name) {
  *function = module;
  return attempt([&] { require(module->program.name == name, "named symbol not found"); });
}

int cuLaunchKernel(Module* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, char** arguments,
                   void** extra) {
  return attempt([&] {
    const Program& program = function->program;
    require(function->context == &current(), "the kernel is of another context");
    require(blocks > 0 && threads % lanes == 0 && threads <= program.most_threads &&
                program.shared_bytes <= 48 * 1024 &&
                program.parameter_bytes <= (setting("MOCK_DRIVER_VERSION", 14000) >= 12010 ? 32764U : 4096U),
            "the launch is past a limit");
    require(grid_y * grid_z * block_y * block_z == 1 && shared_bytes == 0 && extra == nullptr,
            "an unknown kind of launch");
    Launch launch{
        &program, blocks, threads, current().device, {arguments[0], arguments[0] + program.parameter_bytes}};
    ++state().counts.launches;
    state().counts.passes += program.name.starts_with("thalweg_step") ? 1 : 0;
    state().counts.last_stream = stream;
    state().capturing ? state().captured.push_back(std::move(launch)) : execute(launch);
  });
}

int cuMemAlloc_v2(void** memory, std::size_t bytes) { return allocate(memory, bytes, false); }
int cuMemHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return allocate(memory, bytes, true);
}
int cuMemFree_v2(void* memory) { return release(memory); }
int cuMemFreeHost(void* memory) { return release(memory); }

/// The two GPUs have no peer access.
int cuMemcpyAsync(void* to, const void* from, std::size_t bytes, void* /*stream*/) {
  return attempt([&] {
    const auto [target, source] = copy(to, from, bytes);
    require(target == source || std::min(target, source) == Memory::every_device,
            "a copy between GPUs needs cuMemcpyPeerAsync");
  });
}

int cuMemcpyPeerAsync(void* to, Context* to_context, const void* from, Context* from_context,
                      std::size_t bytes, void* /*stream*/) {
  return attempt([&] {
    require(copy(to, from, bytes) == std::array{to_context->device, from_context->device},
            "a copy's memory is not of its context");
  });
}

int cuStreamSynchronize(void* /*stream*/) {
  return attempt([] {
    current();
    require(!state().capturing, "a wait is not permitted during capture");
    ++state().counts.waits;
  });
}

// All work is done at once, so an event is only its context.
int cuEventCreate(Context** event, unsigned /*flags*/) {
  return attempt([&] { *event = &current(); });
}
int cuEventRecord(Context* event, void* /*stream*/) {
  return attempt([&] { require(event == &current(), "the event is of another context"); });
}
int cuStreamWaitEvent(void* /*stream*/, Context* /*event*/, unsigned /*flags*/) {
  return attempt([] { current(); });
}
int cuEventDestroy_v2(Context* /*event*/) { return 0; }
}

}  // namespace thalweg::mock_driver
