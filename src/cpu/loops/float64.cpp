#include "cpu/pass.hpp"

namespace thalweg::cpu::THALWEG_ISA {

template Pass pass_for<DType::float64>(const core::Job&);

}  // namespace thalweg::cpu::THALWEG_ISA
