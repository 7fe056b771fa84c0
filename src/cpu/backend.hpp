#pragma once

#include "kernels/job.hpp"

namespace thalweg::cpu {

/// Copies a job's state[0] to its state[1].
void recode(const core::Job& job, const std::int64_t* geometry);

}  // namespace thalweg::cpu
