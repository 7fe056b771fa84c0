#include "cpu/pass.hpp"

namespace thalweg::cpu::THALWEG_ISA {

template Pass pass_for<DType::bfloat16>(const core::Job&);

}  // namespace thalweg::cpu::THALWEG_ISA
