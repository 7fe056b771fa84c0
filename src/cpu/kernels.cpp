// Compiled once for each instruction set, with THALWEG_ISA naming a namespace of its own. Nothing outside
// that namespace may be emitted here, not even a container's method: the linker could keep this copy for
// processors that cannot run it. The test `isa_symbols` checks that.

#include "cpu/linear.hpp"
#include "cpu/pass.hpp"

namespace thalweg::cpu {

extern constinit const Kernels THALWEG_KERNELS{&THALWEG_ISA::step, &THALWEG_ISA::recode,
                                               &THALWEG_ISA::sum_squares, &THALWEG_ISA::combine,
                                               &THALWEG_ISA::gram};

}  // namespace thalweg::cpu
