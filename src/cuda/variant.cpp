#include "cuda/variant.hpp"

#include <algorithm>
#include <bit>

#include "plan/message.hpp"
#include "thalweg/tensor.hpp"

namespace thalweg::cuda {
namespace {

using core::Operand;

/// Calls visit(part, operand) for each of a job's tensors.
template <class Visit>
void for_each_operand(const core::Job& job, std::span<const core::Accumulator> accumulators,
                      const Visit& visit) {
  visit(Variant::weight_part, job.weight);
  if (job.remainder_format != Format::none) {
    visit(Variant::remainder_part, job.remainder);
  }
  for (const core::Accumulator& accumulator : accumulators) {
    visit(Variant::average_part, accumulator.operand);
  }
  if (job.rule == core::Job::no_rule) {
    return;
  }
  visit(Variant::grad_part, job.grad);
  for (std::size_t s = 0; s < max_states; ++s) {
    if (job.formats[s] != Format::none) {
      visit(Variant::first_state_part + static_cast<int>(s), job.state[s]);
    }
  }
}

/// If the job is one flat matrix, its factors can be read with no strides.
bool take_by_row(core::Job& job, std::span<const core::Accumulator> accumulators,
                 const core::Reduction& reduction, bool blocked) {
  bool flat = true;
  for_each_operand(job, accumulators, [&](int part, const Operand& operand) {
    const bool is_factor = part == Variant::first_state_part || part == Variant::first_state_part + 1;
    flat = flat && (is_factor || operand.geometry == Operand::flat);
  });
  const std::int64_t length = reduction.columns.count;
  const bool keeps_blocks = !blocked || job.blocks.row_length == length ||
                            (job.blocks.row_length % block_size == 0 && length % block_size == 0);
  if (!flat || !keeps_blocks || reduction.matrices.count != 1 || length < block_size / 2 ||
      length >> 31 != 0) {
    return false;
  }
  job.state[0].geometry = job.state[1].geometry = Operand::flat;
  job.blocks = {reduction.rows.count, length, core::divide_up(length, block_size)};
  return true;
}

/// The most elements, up to 16 bytes of the gradient, that one access can take from each of these tensors.
std::uint8_t packet_for(const Operand& grad, std::int64_t row_length, std::initializer_list<Operand> others) {
  for (const int packet : {std::clamp(16 / size_of(grad.dtype), 4, 8), 4}) {
    const auto is_aligned = [&](const Operand& operand) {
      return reinterpret_cast<std::uintptr_t>(operand.data) % std::min(packet * size_of(operand.dtype), 16) ==
             0;
    };
    if (row_length % packet == 0 && is_aligned(grad) && std::ranges::all_of(others, is_aligned)) {
      return static_cast<std::uint8_t>(packet);
    }
  }
  return 1;
}

}  // namespace

Variant choose_variant(core::Job& job, std::span<const core::Accumulator> accumulators,
                       const std::int64_t* geometry, const core::Reduction* reductions) {
  const bool steps = job.rule != core::Job::no_rule;
  const bool blocked = job.grad_scales != nullptr ||
                       std::ranges::any_of(job.formats, [](Format f) { return traits_of(f).blocked; });
  Variant variant{.rule = job.rule,
                  .weight = job.weight.dtype,
                  .grad = steps ? job.grad.dtype : job.weight.dtype,
                  .remainder = job.remainder_format,
                  .states = steps ? job.formats : decltype(job.formats){},
                  .averages = !accumulators.empty(),
                  .records = job.squares != nullptr};
  variant.width = steps && blocked && variant.weight != DType::float64 ? 8 : 4;
  variant.by_row =
      steps && job.factored && take_by_row(job, accumulators, reductions[job.reduction], blocked);

  const core::Filters filters = core::filters_of(job, geometry);
  int widest = 1;
  unsigned flat = 0;
  unsigned transposed = 0;
  std::uintptr_t misalignment = 0;  // In elements.
  for_each_operand(job, accumulators, [&](int part, const Operand& operand) {
    widest = std::max(widest, size_of(operand.dtype));
    if (operand.geometry == Operand::flat) {
      flat |= 1U << part;
      misalignment |= reinterpret_cast<std::uintptr_t>(operand.data) / size_of(operand.dtype);
    } else {
      transposed |= 1U << part;
      variant.strided =
          variant.strided || filters.taps == 0 || core::filters_of(operand, geometry) != filters;
    }
  });

  if (transposed != 0) {
    const std::int64_t length = filters.taps * filters.channels;
    const bool keeps_blocks = !blocked || job.blocks.row_length == length ||
                              (job.blocks.row_length % block_size == 0 && length % block_size == 0);
    variant.strided = variant.strided || (flat & transposed) != 0 || job.factored || !keeps_blocks ||
                      length < block_size / 2 || (length | filters.stride) >> 31 != 0;
    if (variant.strided) {
      return variant;
    }
    variant.taps = static_cast<std::uint8_t>(filters.taps);
    variant.transposed = static_cast<std::uint8_t>(transposed);
    job.blocks = {size_of(job) / length, length, core::divide_up(length, block_size)};
  }

  // 16 bytes of the widest tensor, but a word or more of the narrowest.
  const int packet = std::clamp(16 / widest, 4, int{variant.width});
  if ((misalignment | static_cast<std::uintptr_t>(job.blocks.row_length)) % packet == 0) {
    variant.packet = static_cast<std::uint8_t>(packet);
  }
  // A wider run shares the work of fitting a block's grid among more elements, if the registers hold it.
  const bool all_blocked =
      std::ranges::all_of(job.formats, [](Format f) { return f == Format::none || traits_of(f).blocked; });
  if (variant.packet == 8 && all_blocked && transposed == 0) {
    variant.width = 16;
  }
  return variant;
}

PhaseVariant choose_phase_variant(core::Phase phase, const Variant& pass, const core::Job& job,
                                  const core::Reduction& reduction, const Rule& rule) {
  const DType working = working_dtype(pass.weight);
  PhaseVariant chosen{phase, {.weight = working, .grad = working}};
  Variant& tensors = chosen.tensors;
  if (phase == core::Phase::gather || phase == core::Phase::factors) {
    return chosen;
  }
  tensors.grad = pass.grad;
  if (phase == core::Phase::lines) {
    chosen.tiled = !reduction.is_vector && reduction.columns.count >= block_size / 2;
    tensors.strided = chosen.tiled && job.grad.geometry != Operand::flat;
    tensors.packet = chosen.tiled && !tensors.strided ? packet_for(job.grad, reduction.columns.count, {}) : 1;
    return chosen;
  }

  chosen.reads_weights = !job.factored || std::get<Adafactor>(rule).scale_parameter;
  chosen.sliced = reduction.slice > 1;
  if (chosen.reads_weights) {
    tensors.weight = pass.weight;
    tensors.remainder = pass.remainder;
  }
  if (job.factored) {
    tensors.states = {pass.states[0], pass.states[1]};
  }
  tensors.taps = pass.taps;
  tensors.transposed = pass.transposed & ((1U << Variant::average_part) - 1);
  tensors.strided = pass.strided;
  tensors.by_row = pass.by_row;
  // Adafactor's row factors, or Prodigy's summaries. A row's own factor is read alone.
  const auto summary = [&](std::size_t s) {
    return !job.factored           ? Operand{reduction.summaries[s], Operand::flat, working}
           : s == 0 && pass.by_row ? Operand{}
                                   : job.state[s];
  };
  if (!pass.strided) {
    tensors.packet =
        packet_for(job.grad, job.blocks.row_length, {job.weight, job.remainder, summary(0), summary(1)});
  }
  // A run is as wide as the registers allow, since its loads are all that a thread has in flight.
  const bool light =
      tensors.packet > 1 && pass.taps == 0 && working == DType::float32 && pass.grad != DType::float64;
  tensors.width = !light ? 4 : job.factored ? 16 : 8;
  tensors.packet = std::min(tensors.packet, tensors.width);
  return chosen;
}

int packet_to_convert(const core::Job& job) {
  return packet_for(job.weight, job.blocks.row_length, {job.state[0]});
}

Layout layout_of(const core::Job& job, const std::int64_t* geometry) {
  if (block_count(job) >> 31 != 0) {
    refuse("a tensor on a GPU has ", block_count(job), " blocks of ", block_size,
           " elements; the limit is 2^31 - 1");
  }
  // Granlund and Montgomery (1994), theorem 4.2, for numerators of 31 bits.
  const auto per_row = static_cast<std::uint32_t>(std::max<std::int64_t>(job.blocks.per_row, 1));
  const std::uint32_t shift = 31 + std::bit_width(per_row - 1);
  const core::Filters filters = core::filters_of(job, geometry);
  return {.blocks = static_cast<std::uint32_t>(block_count(job)),
          .per_row = per_row,
          .multiplier = static_cast<std::uint32_t>(core::divide_up(std::int64_t{1} << shift, per_row)),
          .shift = shift,
          .shortfall = static_cast<std::uint32_t>(job.blocks.per_row * block_size - job.blocks.row_length),
          .filter_stride = static_cast<std::uint32_t>(filters.stride),
          .channels = static_cast<std::uint32_t>(filters.channels)};
}

}  // namespace thalweg::cuda
