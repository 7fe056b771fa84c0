#pragma once

// The small kernels that run before the pass. Counts and coefficients are worked out on the device, since
// the host takes no part when a graph is replayed and is not told when a step is skipped.

#include "cuda/run.hpp"
#include "kernels/decide.hpp"
#include "kernels/stage.hpp"

namespace thalweg::cuda {

/// Brings a piece of a table to the device inside the kernel's own arguments. A graph keeps those, whereas
/// it would read a host buffer again on replay, by which time that holds something else.
template <int Packets>
struct Upload {
  static constexpr int capacity = Packets;
  using Shared = NothingShared;

  Packet<4>* to;
  int count;
  std::array<Packet<4>, Packets> packets;

  template <class Thread>
  THALWEG_INLINE void operator()(Thread& thread, Shared& /*shared*/) const {
    if (const std::int64_t i = thread.block * threads_per_block + thread.index; i < count) {
      to[i] = packets[i];
    }
  }
};

using SmallUpload = Upload<250>;
using LargeUpload = Upload<2040>;  // From CUDA 12.1, arguments may take 32,764 bytes.

struct Decide {
  using Shared = NothingShared;

  core::Decision decision;
  core::Verdict* out;

  template <class Thread>
  THALWEG_INLINE void operator()(Thread& thread, Shared& /*shared*/) const {
    if (thread.index == 0) {
      core::decide(decision, *out);
    }
  }
};

/// One thread for each job.
struct Prologue {
  using Shared = NothingShared;

  const core::Job* jobs;
  const Group* groups;  ///< One for each job.
  core::Constants* constants;
  std::int64_t count;
  const core::Verdict* verdict;  ///< May be null.

  template <class Thread>
  THALWEG_INLINE void operator()(Thread& thread, Shared& /*shared*/) const {
    const std::int64_t j = thread.block * threads_per_block + thread.index;
    if (j >= count || (verdict != nullptr && verdict->skip)) {
      return;
    }
    const Group& group = groups[j];
    core::with_rule(jobs[j].rule, [&]<class R>() {
      R rule = *std::get_if<R>(&group.rule);
      refresh(rule.lr, group.lr);
      if constexpr (requires { rule.betas; }) {
        refresh(rule.betas[0], group.betas[0]);
        refresh(rule.betas[1], group.betas[1]);
      }
      rules::Counters counters = core::next_counters(jobs[j]);
      core::write_stage(rule, jobs[j], counters, verdict != nullptr ? verdict->grad_factor : 1, constants[j]);
      core::advance(jobs[j], counters, constants[j]);
    });
  }

 private:
  THALWEG_INLINE static void refresh(double& option, const ScalarView& live) {
    if (live.data != nullptr) {
      option = core::read(live);
    }
  }
};

}  // namespace thalweg::cuda
