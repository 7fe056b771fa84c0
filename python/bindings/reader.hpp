#pragma once

#include "options.hpp"

namespace thalweg::python {

/// What Python must supply or put right before a step can be planned. `_core.pyi` documents it.
enum class Repair : std::uint8_t { version, shard, gradient, state, blocks, average, address };

/// Reads an optimizer's groups, state and averages into the engine's `Parameter`s. It reads everything on
/// each step, since PyTorch moves and replaces tensors with no signal. It changes nothing and calls no code
/// of ours.
class Reader {
 public:
  /// All that it was given must stay as it is until `release`.
  void read(nb::handle work);
  /// Lets go of the tensors, so that gradients can be freed.
  void release();

  Viewer viewer;
  std::vector<Group> groups;
  /// One for each listed parameter, with a gradient or not, so that the engine's kept plan lines up.
  std::vector<Parameter> parameters;
  std::vector<nb::object> sources;  ///< The Python object of each.
  std::optional<double> max_grad_norm;
  nb::list repairs;  ///< (Repair, group or average, parameter or its index). If any, the rest is incomplete.
  nb::list handed_over;  ///< (group, parameter) for what the engine cannot serve.
  nb::list written;

 private:
  /// The slots of one form of rule in one storage, with their keys as Python strings.
  struct Layout {
    struct Key {
      Slot slot;
      nb::handle key;
      nb::handle plain;  ///< PyTorch's key, if that is another.
    };
    int form;
    std::int64_t slice;
    Storage storage;
    std::vector<Key> keys;
  };
  enum class Served : std::uint8_t { yes, no, after_repair };

  /// Two counters, a remainder, and each state with its scales.
  static constexpr std::size_t max_slots = 3 + 2 * max_states;

  void add_group(const Rule& kind, std::size_t number, nb::handle group, const SharedOptions& shared);
  Served view_tensors(nb::handle group, nb::handle param, nb::handle grad, Parameter& parameter);
  bool view_state(nb::handle param, const Layout& layout, Parameter& parameter, std::uintptr_t& scales);
  nb::handle entry_of(nb::handle param);
  const Layout& layout_of(const Rule& rule, int form, Storage storage);
  void find_places(const nb::list& averages);
  void add_averages(const nb::list& averages);
  void view_averaged_only(std::size_t place);
  [[nodiscard]] std::optional<TensorView> view_accumulator(nb::handle tensor, const TensorView& weight);

  nb::handle state_, shards_, gradients_, chosen_;
  Py_ssize_t state_position_ = 0;
  std::deque<Layout> layouts_;
  std::vector<TensorView> slots_;  ///< Reserved in full, so that spans into it stay valid.
  std::vector<TensorView> accumulators_;
  /// For each parameter, a digest of its scales' addresses. Scales that are new may be of an old version.
  std::vector<std::uintptr_t> known_scales_;
  static constexpr std::uintptr_t just_repaired = 1;
  std::vector<PyObject*> order_, last_order_;  ///< The optimizer's parameters, then each average's.
  std::vector<std::size_t> places_;            ///< Each average's parameters' indices in `parameters`.
};

}  // namespace thalweg::python
