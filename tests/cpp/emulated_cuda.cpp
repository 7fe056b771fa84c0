// The CUDA runtime on the CPU. It runs the real kernels for every block and thread of the real launches,
// each thread as a fiber, so barriers and warp exchanges work and sanitizers see every access.

#include "emulated_cuda.hpp"

#include <ucontext.h>

#include <cstring>
#include <functional>
#include <new>
#include <stdexcept>
#include <vector>

#include "cpu/flush.hpp"
#include "cuda/launch.hpp"
#include "thalweg/info.hpp"

namespace thalweg {
namespace {

using cuda::threads_per_block;

/// Runs the threads of one block in turn, each until it ends or has to wait for the others.
class Block {
 public:
  struct Thread {
    std::int64_t block;
    int index;

    void sync() const {
      Block& all = instance();
      const std::int64_t barrier = ++all.fibers_[index].barriers;
      all.wait(index, 0, threads_per_block, [&](const Fiber& other) { return other.barriers >= barrier; });
    }

    template <class T>
    T exchange(T value, int lanes) const {
      Block& all = instance();
      Fiber& own = all.fibers_[index];
      const std::int64_t turn = ++own.exchanges;
      std::memcpy(&own.offered[turn % 2], &value, sizeof value);
      all.wait(index, index - index % cuda::warp_size, cuda::warp_size,
               [&](const Fiber& other) { return other.exchanges >= turn; });
      std::memcpy(&value, &all.fibers_[index ^ lanes].offered[turn % 2], sizeof value);
      return value;
    }
  };

  static Block& instance() {
    static Block block;
    return block;
  }

  void run(const std::function<void(int)>& work) {
    work_ = &work;
    for (Fiber& fiber : fibers_) {
      fiber.barriers = fiber.exchanges = 0;
      fiber.done = false;
    }
    for (int left = threads_per_block; left > 0;) {
      progress_ = false;
      for (int i = 0; i < threads_per_block; ++i) {
        current_ = test::emulator().backwards ? threads_per_block - 1 - i : i;
        if (Fiber& fiber = fibers_[current_]; !fiber.done) {
          swapcontext(&scheduler_, &fiber.context);
          left -= fiber.done ? 1 : 0;
        }
      }
      if (!progress_) {
        throw std::logic_error("a barrier or an exchange was not reached by all its threads");
      }
    }
  }

 private:
  static constexpr std::size_t stack_bytes = std::size_t{256} << 10;

  struct Fiber {
    std::unique_ptr<std::array<char, stack_bytes>> stack{new std::array<char, stack_bytes>};
    ucontext_t context{};
    std::int64_t barriers = 0;
    std::int64_t exchanges = 0;
    std::array<std::uint64_t, 2> offered{};
    bool done = false;
  };

  Block() : fibers_(threads_per_block) {
    for (Fiber& fiber : fibers_) {
      capture(fiber.context);
      fiber.context.uc_stack = {.ss_sp = fiber.stack->data(), .ss_flags = 0, .ss_size = stack_bytes};
      makecontext(&fiber.context, &Block::serve, 0);
      fiber.context.uc_stack = {};  // Or AddressSanitizer would wipe its shadow of the stack at each switch.
    }
  }

  __attribute__((noinline)) static void capture(ucontext_t& context) { getcontext(&context); }

  static void serve() {
    for (Block& all = instance();;) {
      const int index = all.current_;
      (*all.work_)(index);
      all.fibers_[index].done = all.progress_ = true;
      swapcontext(&all.fibers_[index].context, &all.scheduler_);
    }
  }

  template <class Ready>
  void wait(int index, int first, int count, const Ready& ready) {
    progress_ = true;
    for (int other = first; other < first + count; ++other) {
      while (!ready(fibers_[other])) {
        swapcontext(&fibers_[index].context, &scheduler_);
      }
    }
  }

  std::vector<Fiber> fibers_;
  ucontext_t scheduler_{};
  const std::function<void(int)>* work_ = nullptr;
  int current_ = 0;
  bool progress_ = false;
};

bool capturing = false;
std::vector<std::function<void()>> graph;

void submit(std::function<void()> work) { capturing ? graph.push_back(std::move(work)) : work(); }

template <class Mode, class Kernel>
void launch_one(std::int64_t blocks, const Kernel& kernel) {
  static_assert(sizeof kernel <= 32764 && std::is_trivially_copyable_v<Kernel>);
  if (blocks < 1) {
    throw std::logic_error("a launch with no blocks");
  }
  ++test::emulator().launches;
  submit([blocks, kernel] {
    for (std::int64_t b = 0; b < blocks; ++b) {
      typename Kernel::Shared shared;
      std::memset(static_cast<void*>(&shared), 0xff, sizeof shared);
      Block::instance().run([&](int index) {
        [[maybe_unused]] const Mode mode{};  // Each fiber has floating-point modes of its own.
        Block::Thread thread{test::emulator().backwards ? blocks - 1 - b : b, index};
        kernel(thread, shared);
      });
    }
  });
}

}  // namespace

test::Emulator& test::emulator() {
  static Emulator state;
  return state;
}

void test::Emulator::begin_capture() {
  graph.clear();
  capturing = true;
}

void test::Emulator::end_capture() { capturing = false; }

void test::Emulator::replay() {
  for (const auto& work : graph) {
    work();
  }
}

void cuda::launch(const Queue& /*queue*/, std::int64_t blocks, FlushingKernel kernel) {
  ++test::emulator().passes;
  std::visit([&](const auto* chosen) { launch_one<cpu::FlushSubnormals>(blocks, *chosen); }, kernel);
}

void cuda::launch(const Queue& /*queue*/, std::int64_t blocks, ExactKernel kernel) {
  std::visit([&](const auto* chosen) { launch_one<cpu::KeepSubnormals>(blocks, *chosen); }, kernel);
}

cuda::Memory cuda::allocate(int /*device*/, std::size_t bytes, Residence /*residence*/) {
  constexpr std::align_val_t alignment{256};
  ++test::emulator().allocations;
  return {std::memset(::operator new(bytes, alignment), 0xff, bytes),
          [](void* memory) { ::operator delete (memory, std::align_val_t{256}); }};
}

void cuda::copy(void* to, Device to_device, const void* from, Device /*from_device*/, std::size_t bytes,
                const Execution& /*execution*/) {
  if (!to_device.is_cuda()) {
    ++test::emulator().waits;
    if (capturing) {
      throw std::runtime_error("waiting for a stream that is being captured");
    }
  }
  submit([=] { std::memcpy(to, from, bytes); });
}

std::string cuda_architectures() { return "emulated"; }

int cuda_device_count() { return 2; }

}  // namespace thalweg
