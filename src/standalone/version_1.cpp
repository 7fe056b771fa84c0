#include "standalone/version_1.hpp"

#include <algorithm>

#include "standalone/optimizer_impl.hpp"

namespace thalweg::standalone {

Version1State::Version1State(const Rule& rule, const core::Borrowed& weight, bool eight_bits)
    : transposed_(weight.transposed()), counters_(std::array{0.0, 1.0}, {}, {}) {
  TensorView like = weight.view();
  like.device = {};
  slots_ = slots_of(rule, {like.dtype, eight_bits && like.size >= 4096 && blocks_of(like).row_length >= 64});
  std::erase_if(slots_, [](const Slot& slot) { return slot.extent == Slot::Extent::tensor; });
  for (const Slot& slot : slots_) {
    tensors_.push_back(allocate(slot, like, {}));
  }
}

void Version1State::list_records(const std::string& prefix, std::vector<Record>& records) {
  records.push_back({prefix + "counters", &counters_, 1});
  for (std::size_t s = 0; s < slots_.size(); ++s) {
    const bool scales = slots_[s].role == Slot::Role::scales;
    records.push_back(
        {prefix + slots_[s].name + (scales ? "_scales" : ""), &tensors_[s], 0, transposed_ && !scales});
  }
}

void Version1State::migrate(std::span<const Slot> slots, std::span<core::Owned> tensors,
                            const Execution& execution) const {
  for (std::size_t s = 0; s < slots.size(); ++s) {
    const Slot& slot = slots[s];
    if (slot.extent == Slot::Extent::tensor) {
      tensors[s].write(counters_.numbers() + (slot.role == Slot::Role::step ? 0 : 1), execution);
    }
    if (slot.extent != Slot::Extent::element) {
      continue;
    }
    const std::size_t old =
        std::ranges::find_if(
            slots_, [&](const Slot& other) { return other.role == slot.role && other.state == slot.state; }) -
        slots_.begin();
    const Format format = slots_[old].format;
    const bool blocked = traits_of(slot.format).blocked;
    if (format == slot.format && !blocked) {
      tensors[s].write(tensors_[old].view().data, execution);
      continue;
    }
    const core::Owned values = tensors[s].on_cpu(execution);
    const core::Owned scales = blocked ? tensors[s + 1].on_cpu(execution) : core::Owned();
    recode(
        {format, tensors_[old].view(), traits_of(format).blocked ? tensors_[old + 1].view() : TensorView()},
        {slot.format, values.view(), scales.view()});
    tensors[s].write(values.view().data, execution);
    if (blocked) {
      tensors[s + 1].write(scales.view().data, execution);
    }
  }
}

}  // namespace thalweg::standalone
