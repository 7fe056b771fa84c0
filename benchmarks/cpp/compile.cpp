// Compiles kernels for a GPU that need not be here, and writes their machine code to a folder. It prints
// NVRTC's version, and the seconds that each took. benchmarks/machine_code.py reads that.
//
//   thalweg_compile FOLDER CAPABILITY all|adamw|headline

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

/// The pass that a step takes for a tensor of 3 × 3 filters, or for a matrix.
cuda::Variant variant_for(const Rule& rule, Storage storage, Order layout, bool averaged,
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
  return cuda::choose_variant(task.job, task.accumulators, task.geometry.data(), &task.survey);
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
std::map<std::string, cuda::Recipe> recipes_for(std::string_view which) {
  std::map<std::string, cuda::Recipe> recipes;
  const auto add = [&](const cuda::Recipe& recipe) { recipes[cuda::source_of(recipe).name] = recipe; };
  if (which == "headline") {
    for (const Storage storage :
         {Storage{DType::float32, false}, Storage{DType::bfloat16, false}, Storage{DType::float32, true},
          Storage{DType::float16, true}, Storage{DType::bfloat16, true}}) {
      const bool in_every_layout = storage == Storage{DType::bfloat16, true};
      for (std::size_t layout = 0; layout < (in_every_layout ? 3 : 1); ++layout) {
        const cuda::Variant variant = variant_for(AdamW{}, storage, static_cast<Order>(layout), false);
        recipes[message(storage.weight, "_", storage.quantized ? 8 : 32, "_", layout_names[layout], "_",
                        int{variant.width})] = variant;
      }
    }
    return recipes;
  }
  for (int common = 0; common <= static_cast<int>(cuda::Common::gram); ++common) {
    add(static_cast<cuda::Common>(common));
  }
  for (int phase = 0; phase <= static_cast<int>(core::Phase::distances); ++phase) {
    add(static_cast<core::Phase>(phase));
  }
  for (int way = 0; way < 4; ++way) {
    add(cuda::Conversion{DType::float32, way < 2 ? Format::signed8 : Format::positive8, way % 2 != 0});
  }
  for (const Rule& rule : which == "all" ? every_form() : std::vector<Rule>{AdamW{}}) {
    add(cuda::Prologue{static_cast<std::int32_t>(rule.index())});
    if (!scalars_of(rule).empty()) {
      add(cuda::Advance{static_cast<std::int32_t>(rule.index())});
    }
    for (const DType dtype : {DType::float64, DType::float32, DType::bfloat16, DType::float16}) {
      for (const bool quantized : {false, true}) {
        add(variant_for(rule, {dtype, quantized, false}, Order::contiguous, false));
        add(variant_for(rule, {dtype, quantized}, Order::contiguous, false, true));
        const bool in_every_way =
            form_of(rule) == form_of(AdamW{}) && (dtype == DType::float32 || dtype == DType::bfloat16);
        for (int way = 0; way < (in_every_way ? 8 : 1); ++way) {
          add(variant_for(rule, {dtype, quantized}, static_cast<Order>(way / 2), way % 2 != 0));
        }
      }
    }
  }
  return recipes;
}

void compile(const std::filesystem::path& folder, int capability, std::string_view which) {
  const cuda::Nvrtc nvrtc = cuda::Nvrtc::find({99, 0}, capability);
  std::printf("%s\n", nvrtc.release().text().c_str());
  for (const auto& [name, recipe] : recipes_for(which)) {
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
  if (count != 4) {
    throw std::invalid_argument("usage: thalweg_compile FOLDER CAPABILITY all|adamw|headline");
  }
  thalweg::compile(arguments[1], std::stoi(arguments[2]), arguments[3]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
