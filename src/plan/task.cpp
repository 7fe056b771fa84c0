#include "plan/task.hpp"

#include <algorithm>
#include <utility>

#include "plan/message.hpp"

namespace thalweg::core {
namespace {

/// Rows of whole blocks can be taken as one.
void follow_rows(Job& job, const TensorView& weight) {
  if (const Blocks blocks = blocks_of(weight); blocks.row_length % block_size != 0) {
    job.blocks = blocks;
  }
}

/// The CPU steps a transposed matrix in bands of rows, unless that would move any 8-bit block.
void follow_transposed_rows(Job& job, const std::int64_t* geometry) {
  const std::int64_t length =
      std::max(transposed_row(job.weight, geometry), transposed_row(job.grad, geometry));
  const bool blocked = job.grad_scales != nullptr || job.scales != decltype(job.scales){};
  if (length > 0 && (!blocked || (job.blocks.rows == 1 && length % block_size == 0))) {
    job.blocks = {size_of(job) / length, length, divide_up(length, block_size)};
  }
}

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
  if (traits_of(slot.format).blocked) {
    follow_rows(job, weight);
  }
}

/// Sees a tensor as a stack of matrices.
void find_axes(Reduction& reduction, const TensorView& weight, const Shard& shard) {
  const std::size_t rank = weight.shape.size();
  const bool is_cut = shard.mesh != Shard::no_mesh;
  if (is_cut && (shard.whole.size() != rank || shard.offsets.size() != rank)) {
    refuse("its shard has ", rank, " dimensions, and its whole tensor has ", shard.whole.size());
  }
  reduction.is_vector = rank < 2;
  reduction.columns = {weight.size, 0, weight.size};
  for (std::size_t d = 0; d < rank; ++d) {
    const std::int64_t count = weight.shape[d];
    const Axis own{count, is_cut && count > 0 ? shard.offsets[d] : 0, is_cut ? shard.whole[d] : count};
    if (own.first < 0 || own.first + count > own.whole) {
      refuse("its shard lies outside the whole tensor in dimension ", d);
    }
    if (d + 2 >= rank) {
      (d + 2 == rank ? reduction.rows : reduction.columns) = own;
    } else if (Axis& all = reduction.matrices; d == 0 || count == own.whole) {
      all = {all.count * count, all.first * own.whole + own.first, all.whole * own.whole};
    } else {
      refuse("it is sharded along dimension ", d, "; Adafactor needs the first or one of the last two");
    }
  }
  if (weight.device.is_cuda() && !reduction.is_vector && reduction.columns.count > strip_columns) {
    reduction.strip_count = divide_up(reduction.columns.count, strip_columns);
  }
}

/// The factors are spread over the tensor by strides of 0. Their memory is the engine's, and is placed later.
void add_factors(Job& job, const Reduction& reduction, const TensorView& weight, ElementOrder& order) {
  const std::span<const std::int64_t> shape =
      weight.shape.empty() ? std::span(&weight.size, 1) : weight.shape;
  const std::size_t rank = shape.size();
  for (std::size_t side = 0; side < 2; ++side) {
    std::vector<std::int64_t> strides(rank);
    std::int64_t stride = side == 0 ? reduction.rows.whole : reduction.columns.whole;
    for (std::size_t d = rank; d-- > 0;) {
      strides[d] = d + 2 < rank ? std::exchange(stride, stride * shape[d]) : d + 2 == rank + side ? 1 : 0;
    }
    double anywhere = 0;
    TensorView view = TensorView(std::span(&anywhere, 1)).with_borrowed_shape(shape, strides);
    view.dtype = working_dtype(weight.dtype);
    view.device = weight.device;
    job.state[side] = order.operand(view, "factor", Access::read);
    job.state[side].data = nullptr;
    job.formats[side] = plain_format(weight.dtype);
  }
}

void add_rule(Job& job, Reduction& reduction, const Parameter& parameter, const Group& group,
              std::span<const Slot> slots, ElementOrder& order) {
  const TensorView& weight = parameter.weight;
  job.grad = order.operand(parameter.grad, "gradient", Access::read);
  if (parameter.grad_scales.present()) {
    job.grad.data =
        packed(parameter.grad, "8-bit gradient", DType::int8, weight.size, weight.device, Access::read);
    follow_rows(job, weight);
    job.grad_scales =
        static_cast<const float*>(packed(parameter.grad_scales, "scales of the gradient", DType::float32,
                                         block_count(job), weight.device, Access::read));
  } else {
    check_floating(parameter.grad, "gradient");
  }
  if (job.factored) {
    find_axes(reduction, weight, parameter.shard);
    add_factors(job, reduction, weight, order);
  }
  for (std::size_t s = 0; s < slots.size(); ++s) {
    const Slot& slot = slots[s];
    const TensorView view = s < parameter.slots.size() ? parameter.slots[s] : TensorView();
    if (slot.role != Slot::Role::summary) {
      add_slot(job, slot, view, weight, order);
      continue;
    }
    const auto whole = parameter.shard.mesh != Shard::no_mesh ? parameter.shard.whole : weight.shape;
    if (const std::int64_t size = slot.size_beside(weight, whole); size > 0) {
      reduction.summaries[slot.state] =
          packed(view, slot.name, slot.dtype(), size, weight.device, Access::write);
    }
  }
  reduction.slice = slice_of(group.rule);
  reduction.mesh = parameter.shard.mesh;
  reduction.counted = reduction.mesh == Shard::no_mesh || parameter.norm_part >= 0;
  job.rule = static_cast<std::int16_t>(group.rule.index());
  job.form = static_cast<std::uint8_t>(form_of(group.rule));
  job.group = parameter.group;
  job.quantized = parameter.quantized;
  job.norm_part = parameter.norm_part;
  job.id = parameter.id;
  job.squares = parameter.squares;
  job.seed = parameter.seed;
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
  reduction = {};
  geometry.clear();
  accumulators.clear();
  device = weight.device;
  present = group != nullptr || weight.present();
  takes_update = group != nullptr && group->takes_updates;
  if (!present) {
    return;
  }

  check_floating(weight, "weight");
  const auto slots = group != nullptr ? slots_of(group->rule, storage_of(parameter)) : std::vector<Slot>();
  const bool has_sums = std::ranges::count(slots, Slot::Role::summary, &Slot::role) > 0;
  job.reduction = has_sums ? 0 : Job::no_reduction;
  job.factored = has_sums && std::holds_alternative<Adafactor>(group->rule);
  job.stochastic =
      (group != nullptr && is_16_bit_float(weight.dtype) && !parameter.master_weights) ||
      std::ranges::any_of(slots, [](const Slot& slot) { return traits_of(slot.format).stochastic; });
  const bool is_by_position = job.stochastic || has_sums || parameter.grad_scales.present();
  ElementOrder order(weight, "weight", is_by_position ? Order::logical : Order::memory, geometry);
  job.weight = order.operand(weight, "weight", group != nullptr ? Access::write : Access::read);
  job.blocks = {1, weight.size, divide_up(weight.size, block_size)};
  if (group != nullptr) {
    add_rule(job, reduction, parameter, *group, slots, order);
    if (!device.is_cuda()) {
      follow_transposed_rows(job, geometry.data());
    }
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
  job.accumulators = static_cast<std::uint8_t>(accumulators.size());
}

}  // namespace thalweg::core
