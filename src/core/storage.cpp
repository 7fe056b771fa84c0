#include "thalweg/storage.hpp"

#include "core/message.hpp"
#include "core/walk.hpp"
#include "cpu/backend.hpp"

namespace thalweg {

const char* name_of(DType dtype) {
  constexpr std::array names{"float64", "float32", "bfloat16", "float16", "int16", "int8", "uint8"};
  return names.at(static_cast<std::size_t>(dtype));
}

Blocks blocks_of(const TensorView& tensor) {
  const std::int64_t rows = tensor.shape.size() > 1 ? tensor.shape[0] : 1;
  const std::int64_t row_length = rows > 0 ? tensor.size / rows : 0;
  return {rows, row_length, core::divide_up(row_length, block_size)};
}

bool worth_narrowing(const TensorView& weight) {
  // From 64 on, two states' scales never cost more than an eighth of a byte an element.
  return weight.size >= 4096 && blocks_of(weight).row_length >= 64;
}

DType state_dtype(rules::Narrowest narrowest, DType weight, bool narrow) {
  switch (narrow ? narrowest : rules::Narrowest::bits32) {
    case rules::Narrowest::signed8:
      return DType::int8;
    case rules::Narrowest::positive8:
      return DType::uint8;
    case rules::Narrowest::bits16:
      return DType::bfloat16;
    default:
      return working_dtype(weight);
  }
}

std::optional<DType> remainder_dtype(DType weight, bool narrow) {
  if (!is_16_bit_float(weight)) {
    return std::nullopt;
  }
  return narrow ? DType::int8 : DType::int16;
}

void recode(const StateView& from, const StateView& to, std::uint32_t id) {
  using core::Access;
  if (to.values.device.is_cuda()) {
    refuse("state is recoded on the CPU, but the target is on ", to.values.device);
  }
  if (from.values.dtype == DType::int16 || to.values.dtype == DType::int16 ||
      to.values.dtype == DType::float16) {
    refuse("state cannot be recoded from ", from.values.dtype, " to ", to.values.dtype);
  }
  std::vector<std::int64_t> geometry;
  core::Walk walk(to.values, "target", core::Walk::Order::logical, geometry);
  core::Job job;
  job.blocks = blocks_of(to.values.shape.empty() ? from.values : to.values);
  job.id = id;
  job.state = {walk.operand(from.values, "source", Access::read),
               walk.operand(to.values, "target", Access::write)};
  const auto scales = [&](const StateView& state, Access access) {
    return has_scales(state.values.dtype)
               ? static_cast<float*>(core::packed(state.scales, "scales of 8-bit state", DType::float32,
                                                  core::block_count(job), {}, access))
               : nullptr;
  };
  job.scales = {scales(from, Access::read), scales(to, Access::write)};
  cpu::recode(job, geometry.data());
}

}  // namespace thalweg
