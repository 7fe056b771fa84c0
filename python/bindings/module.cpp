// The module thalweg._core. `_core.pyi` documents it.

#include <malloc.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "cuda/memory.hpp"
#include "plane.hpp"
#include "slots.hpp"
#include "stepper.hpp"
#include "thalweg/info.hpp"
#include "thalweg/power_profile.hpp"
#include "thalweg/schedule.hpp"
#include "torch.hpp"

namespace thalweg::python {
namespace {

/// None gives an absent view. If one of them is on a GPU, so are those in pinned memory.
std::vector<TensorView> views(Viewer& viewer, const std::vector<nb::handle>& tensors) {
  std::vector<TensorView> result;
  result.reserve(tensors.size());
  Device gpu;
  for (const nb::handle tensor : tensors) {
    result.push_back(tensor.is_none() ? TensorView() : viewer.view(tensor, "tensor"));
    gpu = result.back().device.is_cuda() ? result.back().device : gpu;
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (result[i].present()) {
      reach(result[i], tensors[i], gpu);
    }
  }
  return result;
}

void combine(Engine& engine, std::vector<nb::handle> inputs, const std::vector<double>& coefficients,
             nb::handle out, std::optional<std::uint32_t> seed, std::int64_t first) {
  Viewer viewer;
  inputs.push_back(out);
  const auto all = views(viewer, inputs);
  const Execution execution = torch_execution();
  const nb::gil_scoped_release unlocked;
  engine.combine(std::span(all).first(all.size() - 1), coefficients, all.back(), execution,
                 seed ? std::optional(Dither{*seed, first}) : std::nullopt);
}

void gram(Engine& engine, nb::handle origin, std::vector<nb::handle> points, nb::handle sums) {
  Viewer viewer;
  points.insert(points.begin(), {origin, sums});
  const auto all = views(viewer, points);
  const Execution execution = torch_execution();
  const nb::gil_scoped_release unlocked;
  engine.gram(all[0], std::span(all).subspan(2), all[1], execution);
}

void decode(Engine& engine, Format format, nb::handle codes, nb::handle scales, nb::handle plain) {
  Viewer viewer;
  const auto all = views(viewer, {codes, scales, plain});
  engine.decode({format, all[0], all[1]}, all[2], torch_execution());
}

void encode(Engine& engine, nb::handle plain, Format format, nb::handle codes, nb::handle scales,
            nb::handle step, nb::handle skip, std::uint32_t id, std::int64_t first_element, int state,
            std::uint32_t write, bool adds) {
  Viewer viewer;
  const auto all = views(viewer, {codes, scales, plain});
  const Device device = all[2].device;
  const Rounding rounding{viewer.numbers(step, "step", 1, device),
                          skip.is_none() ? nullptr : viewer.numbers(skip, "skip", 1, device),
                          id,
                          first_element,
                          state,
                          write};
  (engine.*(adds ? &Engine::accumulate : &Engine::encode))(all[2], {format, all[0], all[1]}, rounding,
                                                           torch_execution());
}

void read_masters(Engine& engine, std::vector<nb::handle> weights, const std::vector<nb::handle>& remainders,
                  const std::vector<nb::handle>& outs) {
  const std::size_t count = weights.size();
  weights.insert(weights.end(), remainders.begin(), remainders.end());
  weights.insert(weights.end(), outs.begin(), outs.end());
  Viewer viewer;
  const auto found = views(viewer, weights);
  const std::span all(found);
  engine.read_masters(all.first(count), all.subspan(count, remainders.size()), all.last(outs.size()),
                      torch_execution());
}

/// Copies tensors into a flat one, one after another, or back out of it.
void copy_flat(Engine& engine, std::vector<nb::handle> tensors, const std::vector<nb::handle>& remainders,
               nb::handle flat, bool gathers) {
  const std::size_t count = tensors.size();
  tensors.insert(tensors.end(), remainders.begin(), remainders.end());
  tensors.resize(2 * count, nb::none());
  tensors.push_back(flat);
  Viewer viewer;
  const auto all = views(viewer, tensors);
  TensorView rest = all.back();
  if (rest.shape.size() != 1 || (rest.size > 1 && !rest.strides.empty() && rest.strides[0] != 1)) {
    throw std::invalid_argument("the flat tensor must have one dimension and no gaps");
  }
  std::vector<TensorView> parts;
  parts.reserve(count);
  for (const TensorView& tensor : std::span(all).first(count)) {
    parts.push_back(rest.with_borrowed_shape(tensor.shape));
    rest.size -= tensor.size;
    if (rest.size < 0) {
      throw std::invalid_argument("the flat tensor is too short");
    }
    rest.data = static_cast<char*>(rest.data) + tensor.size * static_cast<std::int64_t>(size_of(rest.dtype));
  }
  const std::span<const TensorView> whole = std::span(all).first(count);
  engine.read_masters(gathers ? whole : parts, std::span(all).subspan(count, count), gathers ? parts : whole,
                      torch_execution());
}

/// A context manager over a generator. Python runs signal handlers when it enters one of its own functions,
/// so Ctrl-C could end an `__exit__` of Python's before its first line.
struct Block {
  nb::object generator;
};

}  // namespace
}  // namespace thalweg::python

NB_MODULE(_core, m) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature
  using namespace thalweg;
  using namespace thalweg::python;
  const auto or_none = [](const char* name) { return nb::arg(name).none(); };

  nb::set_leak_warnings(false);  // Optimizers often outlive the interpreter's last collection.

  m.def("version", &version);
  m.def("instruction_set", &instruction_set);
  m.def("instruction_sets", &instruction_sets);
  m.def("set_instruction_set", &set_instruction_set);
  m.def("cuda_info", [] {
    const CudaInfo info = cuda_info();
    nb::list devices;
    for (const CudaInfo::Gpu& gpu : info.devices) {
      devices.append(nb::make_tuple(gpu.name, gpu.capability, gpu.problem));
    }
    return nb::make_tuple(info.nvrtc, info.driver, devices);
  });

  m.def("trim_heap", [] {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  });
  m.def("pinned_bytes", [](int device, std::size_t count) {
    const auto drop = [](void* memory) noexcept { delete static_cast<cuda::Memory*>(memory); };
    auto* memory = new cuda::Memory(cuda::allocate(device, count, cuda::Residence::pinned_host));
    return nb::ndarray<nb::numpy, std::uint8_t>(memory->get(), {count}, nb::capsule(memory, drop));
  });

  m.def(
      "check_sampling",
      [](std::optional<double> decay, std::int64_t start, std::int64_t every) {
        validate(Sampling{.decay = decay, .start = start, .every = every});
      },
      or_none("decay"), nb::arg("start"), nb::arg("every"));
  m.def("power_exponent", &power_exponent);
  m.def("post_hoc", [](const std::vector<std::pair<double, double>>& given, double sigma_rel) {
    std::vector<Snapshot> snapshots;
    snapshots.reserve(given.size());
    for (const auto& [steps, width] : given) {
      snapshots.push_back({steps, width});
    }
    PostHoc result = post_hoc(snapshots, sigma_rel);
    return std::pair(std::move(result.coefficients), result.error);
  });
  m.def("sawtooth", [](double high, double low, std::int64_t cycle, std::int64_t step) {
    return Sawtooth{high, low, cycle}(step);
  });

  nb::class_<Block>(m, "Block", nb::is_generic())
      .def(nb::init<nb::object>())
      .def("__enter__", [](const Block& block) { return block.generator.attr("__next__")(); })
      .def("__exit__",
           [](const Block& block, const nb::args& /*error*/) { block.generator.attr("close")(); });

  bind_plane(m);
  bind_slots(m);
  bind_stepper(m);
  nb::class_<Engine>(m, "Engine")
      .def(nb::init<>())
      .def("combine", &combine, nb::arg(), nb::arg(), nb::arg(), or_none("seed"), nb::arg("first"))
      .def("gram", &gram)
      .def("read_masters", &read_masters)
      .def("copy_flat", &copy_flat)
      .def("decode", &decode)
      .def("encode", &encode, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg("step"),
           or_none("skip"), nb::arg("place"), nb::arg("first"), nb::arg("state") = 0, nb::arg("write") = 0,
           nb::arg("adds") = false);
}
