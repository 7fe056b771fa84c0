// Linear combinations and Gram matrices.

#include <algorithm>

#include "engine/impl.hpp"
#include "plan/message.hpp"

namespace thalweg {

using core::Access;

core::Backend& Engine::Impl::gather(const TensorView& lead, const char* lead_name, Access access,
                                    std::span<const TensorView> others, const char* name,
                                    const Execution& where, core::Order visit) {
  has_begun = false;  // The back ends' tables are about to be overwritten.
  bundle.operands.clear();
  bundle.geometry.clear();
  bundle.size = lead.size;
  core::ElementOrder order(lead, lead_name, visit, bundle.geometry);
  core::check_floating(lead, lead_name);
  bundle.operands.push_back(order.operand(lead, lead_name, access));
  for (const TensorView& view : others) {
    core::check_floating(view, name);
    bundle.operands.push_back(order.operand(view, name, Access::read));
  }
  core::Backend& backend = *context_of(lead.device).backend;
  backend.begin(where);
  return backend;
}

void Engine::combine(std::span<const TensorView> inputs, std::span<const double> coefficients,
                     const TensorView& out, const Execution& execution, std::optional<Dither> dither) {
  if (inputs.empty() || inputs.size() != coefficients.size()) {
    refuse("a combination needs one coefficient for each input, and one input or more; got ", inputs.size(),
           " inputs and ", coefficients.size(), " coefficients");
  }
  const bool dithers = dither && is_16_bit_float(out.dtype) &&
                       std::ranges::count(inputs, out.dtype, &TensorView::dtype) > 0 &&
                       std::ranges::count_if(coefficients, [](double c) { return c != 0; }) > 1;
  core::Backend& backend = impl_->gather(out, "output", Access::write, inputs, "input", execution,
                                         dithers ? core::Order::logical : core::Order::memory);
  impl_->bundle.dither =
      dithers ? formats::DitherNoise::of(dither->seed, dither->first) : formats::DitherNoise{};
  const core::Bundle& bundle = impl_->bundle;
  if (bundle.size == 0) {
    return;
  }
  for (std::size_t i = 1; i < bundle.operands.size(); ++i) {
    if (core::partly_overlap(bundle.operands[0], bundle.operands[i], bundle.geometry.data(), bundle.size)) {
      refuse("the output partly overlaps input ", i - 1);
    }
  }
  backend.combine(bundle, coefficients);
}

void Engine::gram(const TensorView& origin, std::span<const TensorView> points, const TensorView& sums,
                  const Execution& execution) {
  if (points.empty() || points.size() > max_gram_points) {
    refuse("a Gram matrix takes 1 to ", max_gram_points, " points; got ", points.size());
  }
  const auto entries = static_cast<std::int64_t>(points.size() * gram_columns);
  void* out = core::packed(sums, "Gram matrix", DType::float64, entries, origin.device, Access::write);
  core::Backend& backend =
      impl_->gather(origin, "origin", Access::read, points, "point", execution, core::Order::memory);
  if (origin.size > 0) {
    backend.gram(impl_->bundle, static_cast<double*>(out));
  }
}

}  // namespace thalweg
