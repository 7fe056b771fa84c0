#include "plan/plan.hpp"

#include <utility>

#include "plan/message.hpp"

namespace thalweg::core {
namespace {

/// Overwrites a list of numbers, and notes whether that changes it.
class Recorder {
 public:
  explicit Recorder(std::vector<std::int64_t>& numbers) : numbers_(numbers) {}

  void add(const TensorView& view, bool with_address = true) {
    const std::size_t rank = view.shape.size();
    const std::size_t strides = view.strides.size();
    std::int64_t* next = take(5 + rank + strides);
    put(next, with_address ? reinterpret_cast<std::int64_t>(view.data) : 0);
    put(next, view.size);
    put(next, view.device.index * 256 + static_cast<int>(view.dtype) * 2 + static_cast<int>(view.read_only));
    put(next, static_cast<std::int64_t>(rank));
    put(next, static_cast<std::int64_t>(strides));
    for (const std::int64_t length : view.shape) {
      put(next, length);
    }
    for (const std::int64_t stride : view.strides) {
      put(next, stride);
    }
  }

  void add(std::initializer_list<std::int64_t> values) {
    std::int64_t* next = take(values.size());
    for (const std::int64_t value : values) {
      put(next, value);
    }
  }

  /// The numbers say how many follow, so a shorter list differs before it ends.
  [[nodiscard]] bool changed() const { return difference_ != 0; }

 private:
  std::int64_t* take(std::size_t count) {
    used_ += count;
    if (used_ > numbers_.size()) {
      numbers_.resize(used_);
      difference_ = 1;
    }
    return &numbers_[used_ - count];
  }

  void put(std::int64_t*& next, std::int64_t value) {
    difference_ |= *next ^ value;
    *next++ = value;
  }

  std::vector<std::int64_t>& numbers_;
  std::size_t used_ = 0;
  std::int64_t difference_ = 0;
};

bool record(const Parameter& parameter, const Group* group, int form, std::vector<std::int64_t>& numbers) {
  Recorder recorder(numbers);
  recorder.add({parameter.group, form, group != nullptr ? slice_of(group->rule) : 0,
                static_cast<int>(group != nullptr && group->takes_updates), parameter.shard.mesh,
                std::ssize(parameter.shard.whole),
                static_cast<int>(parameter.quantized) + 2 * static_cast<int>(parameter.master_weights) +
                    4 * static_cast<int>(parameter.grad_scales.present()),
                parameter.id, parameter.seed, parameter.first_element, parameter.norm_part,
                std::ssize(parameter.slots), std::ssize(parameter.averages)});
  for (const auto& numbers_of_shard : {parameter.shard.whole, parameter.shard.offsets}) {
    for (const std::int64_t number : numbers_of_shard) {
      recorder.add({number});
    }
  }
  recorder.add(parameter.weight);
  recorder.add(parameter.grad, false);
  if (parameter.grad_scales.present()) {
    recorder.add(parameter.grad_scales, false);
  }
  for (const auto& views : {parameter.slots, parameter.averages}) {
    for (const TensorView& view : views) {
      recorder.add(view);
    }
  }
  return recorder.changed();
}

void check_live_option(const ScalarView& option, const char* name, Device device) {
  if (option.data != nullptr && !(device.is_cuda() && option.device == device && is_floating(option.dtype))) {
    refuse("its group's ", name, " is ", option.dtype, " on ", option.device, " and the weight is on ",
           device, "; such an option must be floating-point and on the weight's CUDA device");
  }
}

}  // namespace

void Batch::clear() {
  jobs.clear();
  accumulators.clear();
  geometry.clear();
  reductions.clear();
  wave_ends.clear();
}

Job& Batch::add(const Task& task) {
  const auto rebase = [base = static_cast<std::int32_t>(geometry.size())](Operand& operand) {
    operand.geometry += operand.geometry != Operand::flat ? base : 0;
  };
  Job& job = jobs.emplace_back(task.job);
  job.first_accumulator = static_cast<std::int32_t>(accumulators.size());
  job.norm_part = task.repeated ? -1 : job.norm_part;
  if (job.reduction != Job::no_reduction) {
    job.reduction = static_cast<std::int32_t>(reductions.size());
    reductions.push_back(task.reduction);
  }
  for (const Accumulator& accumulator : task.accumulators) {
    rebase(accumulators.emplace_back(accumulator).operand);
  }
  if (!task.geometry.empty()) {
    for (Operand* operand : {&job.weight, &job.grad, &job.remainder}) {
      rebase(*operand);
    }
    for (Operand& state : job.state) {
      rebase(state);
    }
    geometry.insert(geometry.end(), task.geometry.begin(), task.geometry.end());
  }
  return job;
}

void Batch::end_wave() {
  if (jobs.size() > (wave_ends.empty() ? 0 : wave_ends.back())) {
    wave_ends.push_back(jobs.size());
  }
}

Plan::Change Plan::update(std::size_t index, const Parameter& parameter, const Group* group, int form) {
  Task& task = tasks_[index];
  if (group != nullptr) {
    check_live_option(group->lr, "lr", parameter.weight.device);
    check_live_option(group->betas[0], "betas[0]", parameter.weight.device);
    check_live_option(group->betas[1], "betas[1]", parameter.weight.device);
  }
  if (record(parameter, group, form, sources_[index])) {
    task.plan(parameter, group);
    return Change::planned;
  }
  Job& job = task.job;
  if (group == nullptr ||
      (parameter.grad.data == job.grad.data && parameter.grad_scales.data == job.grad_scales &&
       parameter.squares == job.squares)) {
    return Change::none;
  }
  job.squares = parameter.squares;
  check_address(parameter.grad, "gradient");
  check_address(parameter.grad_scales, "scales of the gradient");
  job.grad.data = parameter.grad.data;
  job.grad_scales = static_cast<const float*>(parameter.grad_scales.data);
  return Change::gradient_moved;
}

bool Plan::update(std::span<const Group> groups, std::span<const int> forms,
                  std::span<const Parameter> parameters) {
  bool known = std::exchange(overlaps_known_, false) && parameters.size() == tasks_.size();
  bool changed = !known;
  tasks_.resize(parameters.size());
  sources_.resize(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    try {
      const int group = parameters[i].group;
      const bool stepped = group != Parameter::no_group;
      if (stepped && static_cast<std::size_t>(group) >= groups.size()) {
        refuse("its group is ", group, " but there are ", groups.size());
      }
      const Change change =
          update(i, parameters[i], stepped ? &groups[group] : nullptr, stepped ? forms[group] : -1);
      changed = changed || change != Change::none;
      known = known &&
              (change == Change::none || (change == Change::gradient_moved && overlaps_.hold_for(tasks_[i])));
    } catch (const std::invalid_argument& error) {
      sources_[i].clear();
      throw ParameterError(i, error.what());
    }
  }
  if (!known) {
    overlaps_.find(tasks_);
  }
  overlaps_known_ = true;
  return changed;
}

}  // namespace thalweg::core
