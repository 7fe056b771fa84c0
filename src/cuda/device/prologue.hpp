#pragma once

// The small kernels that run before the pass. Counts and coefficients are worked out on the device, since
// the host takes no part when a graph is replayed and is not told when a step is skipped.

#include "cuda/device/thread.hpp"
#include "kernels/stage.hpp"

namespace thalweg::cuda {

/// With the options that live on the GPU as they are now.
template <class R>
THALWEG_INLINE R rule_in(const Options& options) {
  const auto refresh = [](double& option, const ScalarView& live) {
    if (live.data != nullptr) {
      option = core::read(live);
    }
  };
  R rule = reinterpret_cast<const R&>(options.rule);
  refresh(rule.lr, options.lr);
  if constexpr (requires { rule.betas; }) {
    refresh(rule.betas[0], options.betas[0]);
    refresh(rule.betas[1], options.betas[1]);
  }
  return rule;
}

template <int Pieces>
THALWEG_INLINE void upload(const UploadArguments<Pieces>& arguments) {
  if (const auto i = static_cast<int>(blockIdx.x * threads_per_block + threadIdx.x); i < arguments.count) {
    arguments.to[i] = arguments.pieces[i];
  }
}

THALWEG_INLINE void decide(const DecideArguments& arguments) {
  if (threadIdx.x == 0) {
    core::decide(arguments.inputs, *arguments.out);
  }
}

template <int Index>
THALWEG_INLINE void advance(const AdvanceArguments& arguments) {
  if (threadIdx.x == 0 && !arguments.decision->skip) {
    rule_in<std::variant_alternative_t<Index, Rule>>(arguments.options)
        .advance(arguments.scalars, arguments.sums);
  }
}

/// One thread for each job. It leaves alone those of other rules. `Bytes` is the rule's size on the host.
template <int Index, std::size_t Bytes>
THALWEG_INLINE void prologue(const PrologueArguments& arguments) {
  using R = std::variant_alternative_t<Index, Rule>;
  static_assert(sizeof(R) == Bytes && Bytes <= sizeof(Options::rule));
  const core::StepDecision* decision = arguments.decision;
  const std::int64_t j = std::int64_t{blockIdx.x} * threads_per_block + threadIdx.x;
  if (j >= arguments.count || arguments.jobs[j].rule != Index || (decision != nullptr && decision->skip)) {
    return;
  }
  const R rule = rule_in<R>(arguments.options[j]);
  const core::Job& job = arguments.jobs[j];
  rules::Counters counters = core::next_counters(job);
  core::write_stage(rule, job, counters, decision != nullptr ? decision->grad_factor : 1,
                    arguments.constants[j]);
  core::advance(job, counters, arguments.constants[j]);
}

}  // namespace thalweg::cuda
