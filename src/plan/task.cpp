#include "plan/task.hpp"

#include <algorithm>

#include "plan/message.hpp"

namespace thalweg::core {
namespace {

void add_slot(Job& job, const Slot& slot, const TensorView& view, const TensorView& weight,
              ElementOrder& order) {
  const std::string key = slot.key();
  if (!view.present() && slot.size_beside(weight) > 0) {
    return slot.needed ? refuse("its ", key, " is missing") : void();
  }
  if (slot.extent != Slot::Extent::element) {
    void* data =
        packed(view, key.c_str(), slot.dtype(), slot.size_beside(weight), weight.device, Access::write);
    if (slot.role == Slot::Role::scales) {
      job.scales[slot.state] = static_cast<float*>(data);
    } else {
      (slot.role == Slot::Role::step ? job.step : job.product) = static_cast<double*>(data);
    }
    return;
  }
  if (view.dtype != slot.dtype()) {
    refuse("the ", key, " is ", view.dtype, "; beside this ", weight.dtype, " weight it must be ",
           slot.dtype());
  }
  const bool is_remainder = slot.role == Slot::Role::remainder;
  (is_remainder ? job.remainder : job.state[slot.state]) = order.operand(view, key.c_str(), Access::write);
  (is_remainder ? job.remainder_format : job.formats[slot.state]) = slot.format;
  if (const Blocks blocks = blocks_of(weight);
      traits_of(slot.format).blocked && blocks.row_length % block_size != 0) {
    job.blocks = blocks;  // Rows of whole blocks can be taken as one.
  }
}

void add_rule(Job& job, const Parameter& parameter, const Group& group, std::span<const Slot> slots,
              ElementOrder& order) {
  check_floating(parameter.grad, "gradient");
  job.grad = order.operand(parameter.grad, "gradient", Access::read);
  for (std::size_t s = 0; s < slots.size(); ++s) {
    add_slot(job, slots[s], s < parameter.slots.size() ? parameter.slots[s] : TensorView(), parameter.weight,
             order);
  }
  job.rule = static_cast<std::int32_t>(group.rule.index());
  job.form = form_of(group.rule);
  job.group = parameter.group;
  job.quantized = parameter.quantized;
  job.norm_part = parameter.norm_part;
  job.id = parameter.id;
  job.first_element = static_cast<std::uint32_t>(parameter.first_element);
}

/// For a weight that is only read.
void add_remainder(Job& job, const TensorView& remainder, ElementOrder& order) {
  if (remainder.dtype != DType::int16 && remainder.dtype != DType::int8) {
    refuse("the remainder is ", remainder.dtype, "; it must be int16 or int8");
  }
  job.remainder = order.operand(remainder, "remainder", Access::read);
  job.remainder_format = remainder_format({job.weight.dtype, remainder.dtype == DType::int8});
}

}  // namespace

void Task::plan(const Parameter& parameter, const Group* group) {
  const TensorView& weight = parameter.weight;
  job = {};
  geometry.clear();
  accumulators.clear();
  device = weight.device;
  present = group != nullptr || weight.present();
  if (!present) {
    return;
  }

  check_floating(weight, "weight");
  const auto slots =
      group != nullptr ? slots_of(group->rule, {weight.dtype, parameter.quantized, parameter.master_weights})
                       : std::vector<Slot>();
  job.stochastic =
      (group != nullptr && is_16_bit_float(weight.dtype) && !parameter.master_weights) ||
      std::ranges::any_of(slots, [](const Slot& slot) { return traits_of(slot.format).stochastic; });
  ElementOrder order(weight, "weight", job.stochastic ? Order::logical : Order::memory, geometry);
  job.weight = order.operand(weight, "weight", group != nullptr ? Access::write : Access::read);
  job.blocks = {1, weight.size, divide_up(weight.size, block_size)};
  if (group != nullptr) {
    add_rule(job, parameter, *group, slots, order);
  } else if (is_16_bit_float(weight.dtype) && !parameter.slots.empty() && parameter.slots[0].present()) {
    add_remainder(job, parameter.slots[0], order);
  }

  for (std::size_t i = 0; i < parameter.averages.size(); ++i) {
    const TensorView& average = parameter.averages[i];
    if (!average.present()) {
      continue;
    }
    if (average.dtype != working_dtype(weight.dtype)) {
      refuse("the average is ", average.dtype, "; beside a ", weight.dtype, " weight it must be ",
             working_dtype(weight.dtype));
    }
    accumulators.push_back({order.operand(average, "average", Access::write), static_cast<std::int32_t>(i)});
  }
  job.accumulators = static_cast<std::int32_t>(accumulators.size());
}

}  // namespace thalweg::core
