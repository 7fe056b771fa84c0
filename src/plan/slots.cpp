#include "kernels/job.hpp"
#include "thalweg/slot.hpp"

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

bool worth_quantizing(const TensorView& weight) {
  // Blocks cannot follow a vector's shards, and a checkpoint should have the same keys however it is sharded.
  // So biases and norms are left out, and only a vector that holds a model's flattened weights is not.
  if (weight.shape.size() <= 1) {
    return weight.size >= std::int64_t{1} << 20;
  }
  // From rows of 64 on, two states' scales never cost more than an eighth of a byte an element.
  return weight.size >= 4096 && weight.size / 64 >= weight.shape[0];
}

std::int64_t Slot::size_beside(const TensorView& weight, std::span<const std::int64_t> whole) const {
  if (extent == Extent::element || extent == Extent::tensor) {
    return extent == Extent::element ? weight.size : 1;
  }
  if (extent == Extent::block) {
    const Blocks blocks = blocks_of(weight);
    return blocks.rows * blocks.per_row;
  }
  if (extent == Extent::sample) {
    return core::divide_up(weight.size, slice);
  }
  const auto shape = whole.empty() ? weight.shape : whole;
  std::int64_t size = shape.empty() ? weight.size : 1;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    size *= d + (extent == Extent::row ? 1 : 2) == shape.size() ? 1 : shape[d];
  }
  return size;
}

std::vector<Slot> slots_of(const Rule& rule, Storage storage) {
  using enum Slot::Role;
  using enum Slot::Extent;
  std::vector<Slot> slots{{"step", step, tensor, Format::float64}};
  std::visit(
      [&]<class R>(const R&) {
        if constexpr (requires { R::product_name; }) {
          slots.push_back({R::product_name, product, tensor, Format::float64, 1});
        }
      },
      rule);
  if (const Format format = remainder_format(storage); format != Format::none) {
    slots.push_back({"remainder", remainder, element, format});
  }
  const auto states = state_of(rule);
  for (std::size_t s = 0; s < states.size(); ++s) {
    if (states[s].min_precision == rules::MinPrecision::factor) {
      continue;
    }
    const Format format = state_format(states[s].min_precision, storage);
    if (format != Format::none) {
      slots.push_back({states[s].name, values, element, format, states[s].initial, s});
    }
    if (traits_of(format).blocked) {
      slots.push_back({states[s].name, scales, block, Format::scales, 0, s});
    }
  }
  const Format plain = plain_format(storage.weight);
  if (std::holds_alternative<Adafactor>(rule)) {
    if (!storage.is_vector) {
      slots.push_back({states[0].name, summary, row, plain, 0, 0});
    }
    slots.push_back(
        {storage.is_vector ? Adafactor::vector_name : states[1].name, summary, column, plain, 0, 1});
  }
  for (std::size_t s = 0; slice_of(rule) > 0 && s < Prodigy::sample_names.size(); ++s) {
    slots.push_back({Prodigy::sample_names[s], summary, sample, plain, 0, s, true, slice_of(rule)});
  }
  slots[0].needed = slots.size() > 1 || is_16_bit_float(storage.weight);  // It seeds the noise.
  return slots;
}

}  // namespace thalweg
