#include "cpu/backend.hpp"
#include "engine/impl.hpp"
#include "plan/message.hpp"
#include "plan/order.hpp"

namespace thalweg {
namespace {

bool is_remainder(Format format) { return format == Format::remainder16 || format == Format::remainder8; }

core::Job conversion(const Encoded& state, const TensorView& plain, bool encodes) {
  using core::Access;
  const bool blocked = traits_of(state.format).blocked;
  if (!(blocked || (state.format == Format::bfloat16 && encodes)) || !is_floating(plain.dtype)) {
    refuse("cannot convert between ", traits_of(state.format).name, " and ", plain.dtype);
  }
  const Access to_state = encodes ? Access::write : Access::read;
  const DType dtype = traits_of(state.format).dtype;
  core::Job job;
  job.blocks = blocks_of(state.values);
  job.formats[0] = state.format;
  job.weight = {core::packed(plain, "plain state", plain.dtype, plain.size, plain.device,
                             encodes ? Access::read : Access::write),
                core::Operand::flat, plain.dtype};
  job.state[0] = {core::packed(state.values, "8-bit state", dtype, plain.size, plain.device, to_state),
                  core::Operand::flat, dtype};
  if (blocked) {
    job.scales[0] = static_cast<float*>(core::packed(state.scales, "scales of 8-bit state", DType::float32,
                                                     block_count(job), plain.device, to_state));
  }
  if (!blocked || job.blocks.row_length % block_size == 0) {
    job.blocks = {1, plain.size, core::divide_up(plain.size, block_size)};
  }
  return job;
}

void convert(core::Backend& backend, const TensorView& plain, const Encoded& state, core::Conversion way,
             const Rounding& rounding, const Execution& execution) {
  if (rounding.state < 0 || rounding.state >= formats::fine_stream) {
    refuse("a rounding's state must be from 0 to ", formats::fine_stream - 1);
  }
  core::Job job = conversion(state, plain, way != core::Conversion::decode);
  job.id = rounding.id;
  job.first_element = static_cast<std::uint32_t>(rounding.first_element);
  backend.begin(execution);
  backend.convert(job, way, rounding);
}

}  // namespace

void Engine::decode(const Encoded& state, const TensorView& plain, const Execution& execution) {
  convert(*impl_->context_of(plain.device).backend, plain, state, core::Conversion::decode, {}, execution);
}

void Engine::encode(const TensorView& plain, const Encoded& state, const Rounding& rounding,
                    const Execution& execution) {
  convert(*impl_->context_of(plain.device).backend, plain, state, core::Conversion::encode, rounding,
          execution);
}

void Engine::accumulate(const TensorView& gradient, const Encoded& sum, const Rounding& rounding,
                        const Execution& execution) {
  if (sum.format != Format::gradient8) {
    refuse("gradients are summed as gradient8, not ", traits_of(sum.format).name);
  }
  convert(*impl_->context_of(gradient.device).backend, gradient, sum, core::Conversion::add, rounding,
          execution);
}

void Engine::read_master(const TensorView& weight, const TensorView& remainder, const TensorView& out,
                         const Execution& execution) {
  read_masters({&weight, 1}, {&remainder, 1}, {&out, 1}, execution);
}

/// Each is an average of one sample.
void Engine::read_masters(std::span<const TensorView> weights, std::span<const TensorView> remainders,
                          std::span<const TensorView> outs, const Execution& execution) {
  if (weights.empty() || remainders.size() != weights.size() || outs.size() != weights.size()) {
    refuse("there must be a remainder and an output for each of one or more weights");
  }
  std::vector<Parameter> parameters;
  parameters.reserve(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i].device != weights[0].device) {
      refuse("the weights are on ", weights[0].device, " and ", weights[i].device);
    }
    parameters.push_back({.weight = weights[i],
                          .grad = {},
                          .slots = remainders.subspan(i, 1),
                          .averages = outs.subspan(i, 1)});
  }
  Impl& impl = *impl_;
  impl.piece.update({}, {}, parameters);
  Impl::DeviceContext& context = impl.context_of(weights[0].device);
  impl.batches_hold_all = false;
  context.batch.clear();
  for (const auto& task : impl.piece.tasks()) {
    context.batch.add(task);
  }
  context.batch.end_wave();

  core::DecisionInputs inputs;
  inputs.moment = core::Moment::beginning;
  inputs.average_count = 1;
  inputs.averages[0].forced = true;
  core::Backend& backend = *context.backend;
  backend.begin(execution);
  backend.load(context.batch, {});
  core::StepDecision* const decision = backend.scratch(0).decision;
  backend.decide(inputs, decision);
  backend.step(decision);
}

void recode(const Encoded& from, const Encoded& to) {
  using core::Access;
  if (to.values.device.is_cuda()) {
    refuse("state is recoded on the CPU, but the target is on ", to.values.device);
  }
  if (is_remainder(from.format) != is_remainder(to.format) || from.format == Format::gradient8 ||
      to.format == Format::gradient8) {
    refuse("state cannot be recoded from ", traits_of(from.format).name, " to ", traits_of(to.format).name);
  }
  std::vector<std::int64_t> geometry;
  core::ElementOrder order(to.values, "target", core::Order::logical, geometry);
  core::Job job;
  job.blocks = blocks_of(to.values.shape.empty() ? from.values : to.values);
  const auto add = [&](std::size_t side, const Encoded& state, const char* name, Access access) {
    const FormatTraits& traits = traits_of(state.format);
    if (state.values.dtype != traits.dtype) {
      refuse("the ", name, " is ", state.values.dtype, "; in the format ", traits.name, " it must be ",
             traits.dtype);
    }
    job.formats[side] = state.format;
    job.state[side] = order.operand(state.values, name, access);
    if (traits.blocked) {
      job.scales[side] = static_cast<float*>(core::packed(
          state.scales, "scales of 8-bit state", DType::float32, core::block_count(job), {}, access));
    }
  };
  add(0, from, "source", Access::read);
  add(1, to, "target", Access::write);
  cpu::recode(job, geometry.data());
}

}  // namespace thalweg
