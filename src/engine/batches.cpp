// Sorts tasks into a batch for each device.

#include <algorithm>

#include "engine/impl.hpp"

namespace thalweg {

using core::Job;
using core::Task;

Engine::Impl::DeviceContext& Engine::Impl::context_of(Device device) {
  if (const auto found = std::ranges::find(contexts, device, &DeviceContext::device);
      found != contexts.end()) {
    return *found;
  }
  contexts.push_back(
      {device, device.is_cuda() ? core::make_cuda_backend(device.index) : core::make_cpu_backend()});
  return contexts.back();
}

void Engine::Impl::find_needs(std::span<const Task> tasks, Needs& needs) {
  needs.contexts.clear();
  needs.averages = needs.norm_parts = 0;
  needs.has_sharded_sums = false;
  for (const Task& task : tasks) {
    if (!task.present) {
      continue;
    }
    if (std::ranges::find(needs.contexts, task.device, &DeviceContext::device) == needs.contexts.end()) {
      needs.contexts.push_back(&context_of(task.device));
    }
    if (task.job.accumulators > 0) {
      needs.averages = std::max<std::size_t>(needs.averages, task.accumulators.back().average + 1);
    }
    needs.has_sharded_sums |= task.job.reduction != Job::no_reduction && task.reduction.mesh >= 0;
    needs.norm_parts = std::max<std::size_t>(needs.norm_parts, std::max(task.job.norm_part + 1, 0));
  }
}

void Engine::Impl::fill_batches(Share share, double update_scale) {
  batches_hold_all = false;
  busy = share == Share::gradients || share == Share::updates ? piece_needs.contexts : plan_needs.contexts;
  for (DeviceContext* context : busy) {
    fill_batch(*context, share, update_scale);
  }
}

/// The free tasks go first, all at once. Then the aliased ones go singly and in order. Their averages must
/// see every update, so those wait for the end of the step.
void Engine::Impl::fill_batch(DeviceContext& context, Share share, double update_scale) const {
  core::Batch& batch = context.batch;
  const bool is_piece = share == Share::gradients || share == Share::updates;
  const std::span<const Task> tasks = is_piece ? piece.tasks() : plan.tasks();
  const auto for_each = [&](const auto& visit) {
    for (std::size_t i = 0; i < tasks.size(); ++i) {
      if (tasks[i].present && tasks[i].device == context.device) {
        visit(tasks[i], is_piece ? Progress::waiting : progress[i]);
      }
    }
  };
  const auto runs = [&](const Task& task, Progress so_far) {
    return so_far == Progress::waiting &&
           (!task.takes_update || share == Share::all || share == Share::updates);
  };
  const auto add = [&](const Task& task) {
    Job& job = batch.add(task);
    job.update_scale = update_scale;
    if (task.aliased || (is_piece && plan.tasks()[job.id].aliased)) {
      job.accumulators = 0;
    }
  };

  batch.clear();
  std::size_t unusual = 0;
  for_each([&](const Task& task, Progress so_far) {
    if (runs(task, so_far) && !task.aliased) {
      add(task);
    } else {
      ++unusual;
    }
  });
  batch.end_wave();
  if (unusual == 0) {
    return;
  }
  for_each([&](const Task& task, Progress so_far) {
    if (runs(task, so_far) && task.aliased && task.is_stepped()) {
      add(task);
      batch.end_wave();
    }
  });
  for_each([&](const Task& task, Progress so_far) {
    const bool is_unaveraged = so_far != Progress::done && (task.aliased || !runs(task, so_far));
    if (share == Share::rest && is_unaveraged && task.job.accumulators > 0) {
      Job& job = batch.add(task);
      job.rule = Job::no_rule;
      job.squares = nullptr;
      job.norm_part = -1;
      if (task.aliased) {
        batch.end_wave();
      }
    }
  });
  batch.end_wave();
  for_each([&](const Task& task, Progress so_far) {
    if (so_far == Progress::waiting && !runs(task, so_far)) {
      batch.add(task);  // For the norm alone.
    }
  });
}

void Engine::Impl::load(std::span<const Group> groups) {
  place_scalars();
  for (DeviceContext* context : busy) {
    context->backend->begin(execution);
    place_reductions(*context, groups);
    context->backend->load(context->batch, groups);
  }
}

}  // namespace thalweg
