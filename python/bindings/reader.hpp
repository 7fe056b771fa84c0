#pragma once

#include "options.hpp"

namespace thalweg::python {

/// What Python must know or do before the parameters that were read can be stepped. `_core.pyi` documents it.
struct Found {
  nb::list unconverted, without_gradient, unfit_averages;
  nb::list fallen_back, waiting, written;
  int gpu = -1;
  bool clips = false;

  /// If not, what was read is incomplete.
  [[nodiscard]] bool is_ready() const {
    return unconverted.empty() && without_gradient.empty() && unfit_averages.empty();
  }
};

/// Reads a step's groups, state and averages into the engine's `Parameter`s. It reads everything anew each
/// time, since PyTorch moves and replaces tensors with no signal. It changes nothing and calls no code of
/// ours.
///
/// It does not judge state. It notices when a parameter's state has another form than when Python last
/// converted it, and asks for that again.
class Reader {
 public:
  /// Gives one `Parameter` for each that is listed or averaged, so that the engine's kept plan lines up. All
  /// that it was given must stay as it is until `release`.
  Found read(nb::handle step, bool with_gradients);
  /// Only some of those that `read` listed. `updates` is None, or has one for each, in place of its gradient.
  Found read_piece(nb::handle step, const nb::list& params, nb::handle updates);
  /// Lets go of the tensors, so that gradients can be freed.
  void release();

  Viewer viewer;
  std::vector<Group> groups;
  std::vector<Parameter> parameters;
  std::optional<double> max_grad_norm;
  /// By a parameter's `id`, its Python object: the optimizer's, then those that are only averaged.
  std::vector<nb::object> sources;
  std::size_t listed = 0;  ///< How many are the optimizer's.

 private:
  /// The slots of one form of rule in one storage.
  struct Layout {
    int form;
    std::int64_t slice;
    bool is_tensor_code;
    Storage storage;
    std::vector<Py_hash_t> keys;
  };
  /// The group that is being read.
  struct OpenGroup {
    std::size_t number;
    nb::handle options;
    SharedOptions shared;
    std::optional<Device> read_for{};  ///< Which tensor options stay on the GPU depends on the device.
    int form = 0;
  };
  enum class Served : std::uint8_t { yes, no, later };

  /// Two counters, a remainder, and each state with its scales.
  static constexpr std::size_t max_slots = 3 + 2 * max_states;

  void start(nb::handle step);
  OpenGroup open_group(std::size_t number);
  void read_options(OpenGroup& group, Device device);
  bool add_parameter(OpenGroup& group, nb::handle update, Parameter& parameter);
  Served view_gradient(nb::handle param, nb::handle grad, bool sharded, Parameter& parameter);
  bool view_stored_gradient(nb::handle grad, Parameter& parameter);
  bool read_shard(nb::handle param, Parameter& parameter) const;
  bool view_state(const OpenGroup& group, Digest form, Parameter& parameter);
  nb::handle state_of(nb::handle param);
  const Layout& layout_of(const OpenGroup& group, Storage storage);
  void find_places();
  void add_averages();
  void add_accumulator(std::size_t average, std::size_t index, Parameter& parameter, std::size_t row);
  bool view_averaged_only(Parameter& parameter);

  Found found_;
  nb::object state_, shards_, gradients_, groups_, rules_, squares_;
  struct Averaged {
    nb::list params, accumulators;
  };
  std::vector<Averaged> averages_;
  std::optional<RuleObject> rule_;
  Py_ssize_t state_position_ = 0;
  std::deque<Layout> layouts_;
  std::vector<TensorView> slots_;  ///< Reserved in full, so that spans into it stay valid.
  std::vector<TensorView> accumulators_;

  /// By id, the digest of a state's form as it was converted, or `attempt_` while that is being done.
  std::vector<std::uint64_t> known_forms_;
  std::uint64_t attempt_ = 1;

  std::vector<std::size_t> group_ends_;                         ///< The ids after each group's last.
  std::vector<std::pair<PyObject*, std::uint32_t>> by_object_;  ///< Sorted, once a piece needs it.
  std::vector<PyObject*> order_, last_order_;  ///< The optimizer's parameters, then each average's.
  std::vector<std::size_t> ids_;               ///< Those of each average's parameters, in turn.
  std::vector<std::int64_t> indices_;          ///< By id and average, its index there, or -1.
};

}  // namespace thalweg::python
