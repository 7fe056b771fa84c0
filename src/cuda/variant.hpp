#pragma once

#include <span>

#include "cuda/arguments.hpp"

namespace thalweg::cuda {

/// Chooses the pass for a job, from its formats, its layout and the alignment of its addresses. For
/// channels-last filters it also cuts the job into rows of one filter each, and for a factored matrix into
/// its own rows. Neither changes a result.
[[nodiscard]] Variant choose_variant(core::Job& job, std::span<const core::Accumulator> accumulators,
                                     const std::int64_t* geometry, const core::Reduction* reductions);

/// Chooses the kernel for one phase of a job's sums, given the pass that `choose_variant` chose.
[[nodiscard]] PhaseVariant choose_phase_variant(core::Phase phase, const Variant& pass, const core::Job& job,
                                                const core::Reduction& reduction, const Rule& rule);

/// See `Variant::packet`.
[[nodiscard]] int packet_to_convert(const core::Job& job);

/// For a job that has been through `choose_variant`.
[[nodiscard]] Layout layout_of(const core::Job& job, const std::int64_t* geometry);

}  // namespace thalweg::cuda
