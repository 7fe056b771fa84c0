#pragma once

// PTX, NVIDIA's virtual instruction set, in a form that the CPU can run a warp at a time. It has the
// instructions that our kernels come to. Any other is refused by name, with std::runtime_error.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "memory.hpp"
#include "mock_driver.hpp"

namespace thalweg::mock_driver {

inline constexpr int lanes = 32;

/// One register of each thread of a warp. Bits above the register's own width are undefined.
using Register = std::array<std::uint64_t, lanes>;

/// The parts of an instruction's name, such as add, rn, ftz and f32.
struct Name {
  std::vector<std::string> parts;

  [[nodiscard]] bool has(std::string_view part) const;
  /// The width of a type such as u16.
  [[nodiscard]] static int bits(const std::string& type);
};

/// Works out one result for each lane from up to three operands.
using Function = void (*)(Register& result, const Register& a, const Register& b, const Register& c);

/// Null if this is no such instruction.
[[nodiscard]] Function arithmetic(const Name& name);

struct Instruction {
  enum class Kind : std::uint8_t {
    compute,
    pack,
    unpack,
    load,
    store,
    branch,
    call,
    leave,
    exit,
    shuffle,
    ballot,
    sync_warp,
    sync_block
  };
  enum class Space : std::uint8_t { global, shared, parameter };

  Kind kind = Kind::compute;
  Space space = Space::global;
  bool is_signed = false;
  bool negated = false;  ///< Of the guard.
  int guard = -1;
  int bytes = 0;  ///< Of one element that is moved, packed or unpacked.
  /// A destination or an address comes first. Negative ones are constants.
  std::vector<int> operands;
  std::int64_t offset = 0;  ///< From the address, or the instruction to go to.
  Function function = nullptr;
  std::string text;
};

/// A module with one kernel.
struct Program {
  enum Special { thread_index, block_index, specials };  ///< The first registers.

  std::string name;
  std::vector<Instruction> code;
  int entry = 0;
  int registers = specials;
  std::vector<Register> constants;  ///< Operand -1 is the first.
  std::size_t parameter_bytes = 0;
  std::size_t shared_bytes = 0;
  unsigned most_threads = 1024;
};

[[nodiscard]] Program parse(std::string_view ptx);

struct Launch {
  const Program* program;
  unsigned blocks;
  unsigned threads;
  int device;
  std::vector<char> parameter;
};

/// Throws std::runtime_error for an access that is out of bounds or misaligned, and for a deadlock.
void run(const Launch& launch, const Memory& memory, Order order);

}  // namespace thalweg::mock_driver
