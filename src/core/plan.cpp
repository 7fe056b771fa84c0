#include "core/plan.hpp"

#include <algorithm>

#include "core/message.hpp"

namespace thalweg::core {
namespace {

void check_live_option(const ScalarView& option, const char* name, Device device) {
  if (option.data != nullptr && !(device.is_cuda() && option.device == device && is_floating(option.dtype))) {
    refuse("its group's ", name, " is ", option.dtype, " on ", option.device, " and the weight is on ",
           device, "; such an option must be floating-point and on the weight's CUDA device");
  }
}

/// Whether the step rounds at random, which ties it to the logical order of the elements.
bool rounds_randomly(const Parameter& parameter, const std::array<rules::State, max_states>& states) {
  bool result = parameter.remainder.present() && parameter.remainder.dtype == DType::int8;
  for (std::size_t i = 0; i < max_states; ++i) {
    result = result || (states[i].narrowest != rules::Narrowest::unused &&
                        size_of(parameter.state[i].values.dtype) < size_of(DType::float32));
  }
  return result;
}

Operand remainder_of(const Parameter& parameter, Walk& walk, Access access) {
  const TensorView& remainder = parameter.remainder;
  if (!is_16_bit_float(parameter.weight.dtype) || (access == Access::read && !remainder.present())) {
    return {};
  }
  if (remainder.dtype != DType::int16 && remainder.dtype != DType::int8) {
    refuse("a ", parameter.weight.dtype, " weight needs an int16 or int8 remainder");
  }
  return walk.operand(remainder, "remainder", access);
}

void add_state(Job& job, const Parameter& parameter, const std::array<rules::State, max_states>& states,
               Walk& walk) {
  const TensorView& weight = parameter.weight;
  for (std::size_t i = 0; i < max_states; ++i) {
    const auto& [name, narrowest, initial] = states[i];
    if (narrowest == rules::Narrowest::unused) {
      continue;
    }
    const auto& [values, scales] = parameter.state[i];
    if (values.dtype != working_dtype(weight.dtype) &&
        values.dtype != state_dtype(narrowest, weight.dtype, true)) {
      refuse("the ", name, " is ", values.dtype, "; beside a ", weight.dtype, " weight it must be ",
             working_dtype(weight.dtype), " or ", state_dtype(narrowest, weight.dtype, true));
    }
    job.state[i] = walk.operand(values, name, Access::write);
    if (has_scales(values.dtype)) {
      if (const Blocks blocks = blocks_of(weight); blocks.row_length % block_size != 0) {
        job.blocks = blocks;  // Rows of whole blocks can be walked as one.
      }
      job.scales[i] = static_cast<float*>(packed(scales, "scales of 8-bit state", DType::float32,
                                                 block_count(job), weight.device, Access::write));
    }
  }
}

void add_rule(Job& job, const Parameter& parameter, const Group& group, Walk& walk) {
  check_floating(parameter.grad, "gradient");
  check_live_option(group.lr, "lr", parameter.weight.device);
  check_live_option(group.betas[0], "betas[0]", parameter.weight.device);
  check_live_option(group.betas[1], "betas[1]", parameter.weight.device);
  const char* product = product_name_of(group.rule);
  if (parameter.step == nullptr || (product != nullptr && parameter.product == nullptr)) {
    refuse("its ", parameter.step == nullptr ? "step" : product, " is missing");
  }
  job.grad = walk.operand(parameter.grad, "gradient", Access::read);
  job.step = parameter.step;
  job.product = product != nullptr ? parameter.product : nullptr;
  job.rule = static_cast<std::int32_t>(group.rule.index());
  job.group = parameter.group;
  job.norm_part = parameter.norm_part;
  job.id = parameter.id;
  job.first_element = static_cast<std::uint32_t>(parameter.first_element);
}

}  // namespace

void Plan::clear() {
  jobs.clear();
  sources.clear();
  accumulators.clear();
  geometry.clear();
  wave_ends.clear();
}

void Plan::add(const Parameter& parameter, std::size_t source, const Group* group) {
  const TensorView& weight = parameter.weight;
  check_floating(weight, "weight");
  const auto states = group != nullptr ? state_of(group->rule) : std::array<rules::State, max_states>{};
  const Access access = group != nullptr ? Access::write : Access::read;

  Job job;
  job.rounds_randomly = group != nullptr && rounds_randomly(parameter, states);
  Walk walk(weight, "weight", job.rounds_randomly ? Walk::Order::logical : Walk::Order::memory, geometry);
  job.weight = walk.operand(weight, "weight", access);
  job.remainder = remainder_of(parameter, walk, access);
  job.blocks = {1, weight.size, divide_up(weight.size, block_size)};
  if (group != nullptr) {
    add_rule(job, parameter, *group, walk);
    add_state(job, parameter, states, walk);
  }

  job.first_accumulator = static_cast<std::int32_t>(accumulators.size());
  for (std::size_t i = 0; i < parameter.averages.size(); ++i) {
    const TensorView& average = parameter.averages[i];
    if (!average.present()) {
      continue;
    }
    if (average.dtype != working_dtype(weight.dtype)) {
      refuse("the average is ", average.dtype, "; beside a ", weight.dtype, " weight it must be ",
             working_dtype(weight.dtype));
    }
    accumulators.push_back({walk.operand(average, "average", Access::write), static_cast<std::int32_t>(i)});
    ++job.accumulators;
  }
  jobs.push_back(job);
  sources.push_back(source);
}

}  // namespace thalweg::core
