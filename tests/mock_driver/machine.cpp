// Runs a launch, one thread block after another. A warp runs until all its threads have left or reached a
// barrier. Those of them that are furthest behind go first, which brings them together again after a branch.

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "plan/message.hpp"
#include "ptx.hpp"

namespace thalweg::mock_driver {
namespace {

using Kind = Instruction::Kind;
using Mask = std::uint32_t;

template <class Visit>
void for_each_lane(Mask mask, const Visit& visit) {
  for (; mask != 0; mask &= mask - 1) {
    visit(std::countr_zero(mask));
  }
}

/// What a thread block's warps share.
struct Block {
  const Launch& launch;
  const Memory& memory;
  Order order;
  std::vector<char> shared;
};

class Warp {
 public:
  Warp(Block& block, std::span<Register> registers, unsigned block_index, unsigned first_thread)
      : block_(block), program_(*block.launch.program), registers_(registers) {
    registers[Program::block_index].fill(block_index);
    for (int lane = 0; lane < lanes; ++lane) {
      registers[Program::thread_index][lane] = first_thread + lane;
    }
    ready_[program_.entry] = ~Mask{0};
  }

  /// Returns whether it stopped at a barrier.
  bool run() {
    while (!ready_.empty()) {
      const auto [at, all] = *ready_.begin();
      const Mask mask = block_.order == Order::warps_together ? all
                        : block_.order == Order::one_by_one   ? all & -all
                                                              : std::bit_floor(all);
      if ((ready_[at] &= ~mask) == 0) {
        ready_.erase(at);
      }
      advance(at, mask);
      if (ready_.empty() && !waiting_.empty() && meet()) {
        return true;
      }
    }
    return false;
  }

 private:
  [[nodiscard]] const Register& in(const Instruction& one, std::size_t i) const {
    const int operand = one.operands[std::min(i, one.operands.size() - 1)];
    return operand < 0 ? program_.constants[-1 - operand] : registers_[operand];
  }
  [[nodiscard]] Register& out(const Instruction& one, std::size_t i) const {
    return registers_[one.operands[i]];
  }

  [[nodiscard]] static Mask truth_of(const Register& predicate) {
    Mask mask = 0;
    for (int lane = 0; lane < lanes; ++lane) {
      mask |= static_cast<Mask>(predicate[lane] & 1) << lane;
    }
    return mask;
  }

  /// Runs some threads until they branch, wait, leave or catch up with others.
  void advance(int at, Mask mask) {
    const bool together = block_.order == Order::warps_together;
    const int others = together && !ready_.empty() ? ready_.begin()->first : -1;
    for (; at != others; ++at) {
      const Instruction& one = program_.code[at];
      const Mask active =
          one.guard < 0 ? mask : mask & (truth_of(registers_[one.guard]) ^ (one.negated ? ~0U : 0U));
      if (active == 0) {
        continue;
      }
      if (one.kind < Kind::branch) {
        execute(one, active);
        continue;
      }
      if (active != mask) {
        ready_[at + 1] |= mask & ~active;
      }
      return jump(one, at, active);
    }
    ready_[at] |= mask;
  }

  void jump(const Instruction& one, int at, Mask mask) {
    if (one.kind == Kind::call) {
      for_each_lane(mask, [&](int lane) { out(one, 0)[lane] = at + 1; });
    }
    if (one.kind == Kind::branch || one.kind == Kind::call) {
      ready_[static_cast<int>(one.offset)] |= mask;
    } else if (one.kind == Kind::leave) {
      for_each_lane(mask, [&](int lane) { ready_[static_cast<int>(in(one, 0)[lane])] |= 1U << lane; });
    } else if (one.kind != Kind::exit) {
      waiting_[at] |= mask;
    }
  }

  /// Carries out the instruction at which the whole warp waits. Returns whether it is the block's barrier.
  bool meet() {
    const auto [at, mask] = *waiting_.begin();
    const Instruction& one = program_.code[at];
    if (mask != ~Mask{0}) {
      throw std::runtime_error("only part of a warp reached " + one.text);
    }
    if (one.kind == Kind::shuffle) {
      const Register values = in(one, one.operands.size() - 4);  // A predicate may come before it.
      for (int lane = 0; lane < lanes; ++lane) {
        out(one, 0)[lane] = values[(lane ^ in(one, one.operands.size() - 3)[lane]) % lanes];
      }
    } else if (one.kind == Kind::ballot) {
      out(one, 0).fill(truth_of(in(one, 1)));
    }
    waiting_.clear();
    ready_[at + 1] = mask;
    return one.kind == Kind::sync_block;
  }

  void execute(const Instruction& one, Mask mask) {
    const std::size_t count = one.operands.size() - 1;
    if (one.kind == Kind::compute && mask == ~Mask{0}) {
      one.function(out(one, 0), in(one, 1), in(one, 2), in(one, 3));
    } else if (one.kind == Kind::compute) {
      Register result;
      one.function(result, in(one, 1), in(one, 2), in(one, 3));
      for_each_lane(mask, [&](int lane) { out(one, 0)[lane] = result[lane]; });
    } else if (one.kind == Kind::unpack) {
      for_each_lane(mask, [&](int lane) {
        for (std::size_t i = 0; i < count; ++i) {
          out(one, i)[lane] = in(one, count)[lane] >> 8 * one.bytes * i;
        }
      });
    } else {
      for_each_lane(mask, [&](int lane) { move(one, lane, count); });
    }
  }

  /// Packs, loads or stores `count` elements.
  void move(const Instruction& one, int lane, std::size_t count) {
    std::uint64_t packed = 0;
    char* memory =
        one.kind == Kind::pack ? reinterpret_cast<char*>(&packed) : locate(one, lane, count * one.bytes);
    for (std::size_t i = 1; i <= count; ++i, memory += one.bytes) {
      if (one.kind == Kind::load) {
        std::uint64_t value = 0;
        std::memcpy(&value, memory, one.bytes);
        const std::uint64_t sign = one.is_signed ? std::uint64_t{1} << (8 * one.bytes - 1) : 0;
        out(one, i)[lane] = (value ^ sign) - sign;
      } else {
        std::memcpy(memory, &in(one, i)[lane], one.bytes);
      }
    }
    if (one.kind == Kind::pack) {
      out(one, 0)[lane] = packed;
    }
  }

  char* locate(const Instruction& one, int lane, std::size_t bytes) {
    const auto fail = [&](const char* fault) {
      return std::runtime_error(message("thread ", registers_[Program::thread_index][lane], " of block ",
                                        registers_[Program::block_index][lane], " made an access that is ",
                                        fault, ": ", one.text));
    };
    std::uint64_t address = in(one, 0)[lane] + one.offset;
    if (address % bytes != 0) {
      throw fail("misaligned");
    }
    if (one.space == Instruction::Space::global) {
      extent_ = extent_.holds(address, bytes) ? extent_ : block_.memory.find(address);
      if (!extent_.holds(address, bytes)) {
        throw fail("out of bounds");
      }
      if (extent_.device != Memory::every_device && extent_.device != block_.launch.device) {
        throw fail("to another device");
      }
      return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
    }
    const std::vector<char>& space =
        one.space == Instruction::Space::shared ? block_.shared : block_.launch.parameter;
    address &= 0xffffffff;
    if (address + bytes > space.size()) {
      throw fail("out of bounds");
    }
    return const_cast<char*>(&space[address]);
  }

  Block& block_;
  const Program& program_;
  std::span<Register> registers_;
  std::map<int, Mask> ready_, waiting_;  ///< By their next instruction.
  Memory::Extent extent_;                ///< Of the last access.
};

}  // namespace

void run(const Launch& launch, const Memory& memory, Order order) {
  const Program& program = *launch.program;
  const unsigned warp_count = launch.threads / lanes;
  const auto nth = [&](unsigned i, unsigned count) {
    return order == Order::one_by_one_backwards ? count - 1 - i : i;
  };
  static std::vector<Register> registers;  // As on a GPU, they hold whatever was left in them.
  registers.resize(std::max<std::size_t>(registers.size(), std::size_t{warp_count} * program.registers));
  for (unsigned b = 0; b < launch.blocks; ++b) {
    Block block{launch, memory, order, std::vector<char>(program.shared_bytes, '\xdb')};
    std::vector<Warp> warps;
    for (unsigned w = 0; w < warp_count; ++w) {
      warps.emplace_back(block, std::span(registers).subspan(w * program.registers, program.registers),
                         nth(b, launch.blocks), nth(w, warp_count) * lanes);
    }
    for (std::size_t stopped = warp_count; stopped != 0;) {
      stopped = std::ranges::count_if(warps, &Warp::run);
      if (stopped % warp_count != 0) {
        throw std::runtime_error("only part of a thread block reached a barrier");
      }
    }
  }
}

}  // namespace thalweg::mock_driver
