// The files of this folder are compiled once for each instruction set, with THALWEG_ISA naming a namespace of
// its own. Nothing outside that namespace may be emitted here, not even a container's method: the linker
// could keep this copy for processors that cannot run it. The test `isa_symbols` checks that.

#include "cpu/convert.hpp"
#include "cpu/recode.hpp"
#include "cpu/record.hpp"
#include "cpu/sums.hpp"

namespace thalweg::cpu {

extern constinit const Loops THALWEG_LOOPS{
    &THALWEG_ISA::step,   &THALWEG_ISA::record,      &THALWEG_ISA::recode,  &THALWEG_ISA::convert,
    &THALWEG_ISA::reduce, &THALWEG_ISA::sum_squares, &THALWEG_ISA::combine, &THALWEG_ISA::gram};

}  // namespace thalweg::cpu
