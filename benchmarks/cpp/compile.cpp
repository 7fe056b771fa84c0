// Compiles kernels for a GPU that need not be here, and writes their machine code to a folder. It prints
// NVRTC's version, and the seconds that each took. benchmarks/machine_code.py reads that.
//
//   thalweg_compile FOLDER CAPABILITY all|adamw|headline|sums|norm [SHARE SHARES]

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>

#include "cuda/sources.hpp"
#include "cuda/variant.hpp"
#include "kernels/stage.hpp"
#include "plan/message.hpp"
#include "plan/task.hpp"

namespace thalweg {
namespace {

enum class Order : std::uint8_t { contiguous, channels_last, unaligned, strided };
constexpr std::array layout_names{"contiguous", "channels-last", "unaligned", "strided"};

/// The kernels that a step takes for a tensor of 3 × 3 filters, or for a matrix: the pass, and then any sums.
std::vector<cuda::Recipe> kernels_for(const Rule& rule, Storage storage, Order layout, bool averaged,
                                      bool is_matrix = false) {
  using Dims = std::array<std::int64_t, 4>;
  static constexpr Dims shape{64, 64, 3, 3};
  static constexpr Dims channels_last{576, 1, 192, 64};
  static constexpr Dims transposed{9, 576, 3, 1};
  alignas(16) static std::array<double, 2> memory;  // It is never touched.
  const auto tensor = [](DType dtype, std::int64_t size) {
    TensorView view = std::span(memory);
    view.dtype = dtype;
    view.size = size;
    return view;
  };
  const auto like_weight = [&](DType dtype) {
    return tensor(dtype, 0).with_shape(
        shape, layout == Order::channels_last ? channels_last : std::span<const std::int64_t>());
  };
  const TensorView weight = is_matrix ? tensor(storage.weight, 0).with_shape(std::span(shape).first(2))
                                      : like_weight(storage.weight);
  TensorView grad = layout == Order::strided ? weight.with_shape(shape, transposed) : weight;
  grad.data = static_cast<char*>(grad.data) + (layout == Order::unaligned ? size_of(grad.dtype) : 0);
  std::vector<TensorView> slots;
  for (const Slot& slot : slots_of(rule, storage)) {
    const bool follows = slot.extent == Slot::Extent::element && !storage.quantized && !is_matrix;
    slots.push_back(follows ? like_weight(slot.dtype()) : tensor(slot.dtype(), slot.size_beside(weight)));
  }
  const std::array averages{averaged ? like_weight(working_dtype(storage.weight)) : TensorView()};
  const Group group{rule};
  core::Task task;
  Parameter parameter{0, storage.quantized, weight, grad, slots, averages};
  parameter.master_weights = storage.master_weights;
  task.plan(parameter, &group);
  const cuda::Variant pass =
      cuda::choose_variant(task.job, task.accumulators, task.geometry.data(), &task.reduction);
  std::vector<cuda::Recipe> kernels{pass};
  for (int number = 0; number <= static_cast<int>(core::Phase::distances); ++number) {
    if (const auto phase = static_cast<core::Phase>(number); takes(task.job, phase)) {
      kernels.emplace_back(cuda::choose_phase_variant(phase, pass, task.job, task.reduction, rule));
    }
  }
  return kernels;
}

/// One rule for each choice of state.
std::vector<Rule> every_form() {
  std::vector<Rule> forms;
  for (std::size_t index = 0; index < std::variant_size_v<Rule>; ++index) {
    core::with_rule(static_cast<std::int32_t>(index), [&]<class R>() {
      if constexpr (requires { R::forms(); }) {
        std::ranges::copy(R::forms(), std::back_inserter(forms));
      } else {
        forms.emplace_back(R{});
      }
    });
  }
  return forms;
}

/// By the name of the file to write.
using Recipes = std::map<std::string, cuda::Recipe>;

Recipes headline_passes() {
  Recipes recipes;
  for (const Storage storage :
       {Storage{DType::float32, false}, Storage{DType::bfloat16, false}, Storage{DType::float32, true},
        Storage{DType::float16, true}, Storage{DType::bfloat16, true}}) {
    const bool in_every_layout = storage == Storage{DType::bfloat16, true};
    for (std::size_t layout = 0; layout < (in_every_layout ? 3 : 1); ++layout) {
      const cuda::Recipe pass = kernels_for(AdamW{}, storage, static_cast<Order>(layout), false).front();
      recipes[message(storage.weight, "_", storage.quantized ? 8 : 32, "_", layout_names[layout], "_",
                      int{std::get<cuda::Variant>(pass).width})] = pass;
    }
  }
  return recipes;
}

/// Those sums over a matrix that read all of it. A name ends with the elements of one round of the main loop.
Recipes headline_sums() {
  Recipes recipes;
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    const auto add = [&](const char* name, const Rule& rule, std::size_t kernel) {
      const cuda::Recipe recipe = kernels_for(rule, {dtype}, Order::contiguous, false, true).at(kernel);
      const auto& variant = std::get<cuda::PhaseVariant>(recipe);
      recipes[message(name, "_", dtype, "_", variant.tiled ? 32 : int{variant.tensors.width})] = recipe;
    };
    add("lines", Adafactor{}, 1);
    add("updates", Adafactor{}, 4);
    add("absolute", Adafactor{.scale_parameter = false}, 4);
    add("distances", Prodigy{}, 1);
  }
  return recipes;
}

Recipes every_kernel(const std::vector<Rule>& rules) {
  Recipes recipes;
  const auto add = [&](const std::vector<cuda::Recipe>& more) {
    for (const cuda::Recipe& recipe : more) {
      recipes[cuda::source_of(recipe).name] = recipe;
    }
  };
  for (int common = 0; common <= static_cast<int>(cuda::Common::gram); ++common) {
    add({static_cast<cuda::Common>(common)});
  }
  for (const core::Conversion way : {core::Conversion::decode, core::Conversion::encode}) {
    add({cuda::Conversion{DType::float32, Format::signed8, way, 4},
         cuda::Conversion{DType::float32, Format::positive8, way, 1},
         cuda::Conversion{DType::bfloat16, Format::gradient8, way, 8}});
  }
  add({cuda::Conversion{DType::bfloat16, Format::gradient8, core::Conversion::add, 8},
       cuda::Conversion{DType::float32, Format::gradient8, core::Conversion::add, 4},
       cuda::Conversion{DType::float32, Format::bfloat16, core::Conversion::encode, 4}});
  cuda::Recipe from_blocks =
      kernels_for(AdamW{}, {DType::bfloat16, true, false}, Order::contiguous, false).front();
  std::get<cuda::Variant>(from_blocks).grad = DType::int8;
  add({from_blocks});
  for (const Rule& rule : rules) {
    add({cuda::Prologue{static_cast<std::int32_t>(rule.index())}});
    if (!scalars_of(rule).empty()) {
      add({cuda::Advance{static_cast<std::int32_t>(rule.index())}});
    }
    for (const DType dtype : {DType::float64, DType::float32, DType::bfloat16, DType::float16}) {
      for (const bool quantized : {false, true}) {
        add(kernels_for(rule, {dtype, quantized, false}, Order::contiguous, false));
        add(kernels_for(rule, {dtype, quantized}, Order::contiguous, false, true));
        const bool in_every_way =
            form_of(rule) == form_of(AdamW{}) && (dtype == DType::float32 || dtype == DType::bfloat16);
        for (int way = 0; way < (in_every_way ? 8 : 1); ++way) {
          add(kernels_for(rule, {dtype, quantized}, static_cast<Order>(way / 2), way % 2 != 0));
        }
      }
    }
  }
  return recipes;
}

Recipes recipes_for(std::string_view which) {
  return which == "headline" ? headline_passes()
         : which == "sums"   ? headline_sums()
         : which == "norm"   ? Recipes{{"norm", cuda::Common::squares}}
                             : every_kernel(which == "all" ? every_form() : std::vector<Rule>{AdamW{}});
}

void compile(const std::filesystem::path& folder, int capability, std::string_view which, int share,
             int shares) {
  const cuda::Nvrtc nvrtc = cuda::Nvrtc::find({99, 0}, capability);
  std::printf("%s\n", nvrtc.release().text().c_str());
  int number = 0;
  for (const auto& [name, recipe] : recipes_for(which)) {
    if (number++ % shares != share) {
      continue;
    }
    std::ofstream file;
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.open(folder / (name + ".cubin"), std::ios::binary);
    const auto start = std::chrono::steady_clock::now();
    file << nvrtc.compile(cuda::source_of(recipe), capability);
    std::printf("%s %.2f\n", name.c_str(),
                std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
}

}  // namespace
}  // namespace thalweg

int main(int count, char** arguments) try {
  if (count != 4 && count != 6) {
    throw std::invalid_argument(
        "usage: thalweg_compile FOLDER CAPABILITY all|adamw|headline|sums|norm [SHARE SHARES]");
  }
  thalweg::compile(arguments[1], std::stoi(arguments[2]), arguments[3],
                   count == 6 ? std::stoi(arguments[4]) : 0, count == 6 ? std::stoi(arguments[5]) : 1);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
