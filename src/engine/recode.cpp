#include "cpu/backend.hpp"
#include "plan/message.hpp"
#include "plan/order.hpp"

namespace thalweg {
namespace {

bool is_remainder(Format format) { return format == Format::remainder16 || format == Format::remainder8; }

}  // namespace

void recode(const Encoded& from, const Encoded& to) {
  using core::Access;
  if (to.values.device.is_cuda()) {
    refuse("state is recoded on the CPU, but the target is on ", to.values.device);
  }
  if (is_remainder(from.format) != is_remainder(to.format)) {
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
