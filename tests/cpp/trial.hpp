#pragma once

// A short training run over awkward tensors, whose every bit can be compared with another's.

#include <cmath>
#include <deque>

#include "arrays.hpp"

namespace thalweg::test {

struct Precision {
  DType dtype;
  int state_bits;
  bool master_weights = true;
};

inline constexpr std::array<Precision, 10> storages{{{DType::float32, 32},
                                                     {DType::float64, 32},
                                                     {DType::bfloat16, 32},
                                                     {DType::float16, 32},
                                                     {DType::float32, 8},
                                                     {DType::bfloat16, 8},
                                                     {DType::float16, 8},
                                                     {DType::float64, 8},
                                                     {DType::bfloat16, 8, false},
                                                     {DType::float16, 32, false}}};

/// A tensor of any floating dtype, which starts `offset` elements into its memory and ends with it.
class Tensor {
 public:
  Tensor(const std::vector<double>& values, DType dtype, Device device, std::int64_t offset = 0)
      : memory_(core::vector_of(static_cast<std::int64_t>(values.size()) + offset, device), dtype, {}),
        offset_(offset) {
    set(values);
  }

  [[nodiscard]] TensorView view() const {
    TensorView view = memory_.view();
    view.data = static_cast<char*>(view.data) + offset_ * size_of(view.dtype);
    view.size -= offset_;
    return view;
  }

  void set(std::vector<double> values) {
    values.insert(values.begin(), offset_, 0);
    const core::Owned rounded(core::vector_of(memory_.view().size, {}), memory_.view().dtype, {});
    Engine engine;
    core::assign(engine, rounded.view(), std::span(values), {});
    memory_.write(rounded.view().data, {});
  }

  [[nodiscard]] std::vector<double> get() const {
    std::vector<double> values(memory_.view().size);
    Engine engine;
    core::assign(engine, std::span(values), memory_.on_cpu({}).view(), {});
    values.erase(values.begin(), values.begin() + offset_);
    return values;
  }

 private:
  core::Owned memory_;
  std::int64_t offset_;
};

/// Returns all the weights, state and averages after three steps, of which the second is skipped.
///
/// Gradients are multiples of 2⁻⁶, so that their norm is exact in any order of summation.
inline std::vector<double> trial(const Rule& rule, Precision storage, Device device, int threads = 0,
                                 bool every_layout = true) {
  struct Layout {
    std::vector<std::int64_t> shape, grad_strides;
    std::int64_t offset;
  };
  const std::array<Layout, 7> layouts{{{{65, 128}, {}, 0},       // Aligned, and just over one GPU chunk.
                                       {{21, 203}, {}, 1},       // Misaligned, with short last blocks.
                                       {{32, 136}, {1, 32}, 0},  // A transposed gradient.
                                       {{15, 32, 3, 3}, {288, 1, 96, 32}, 0},  // A channels-last one.
                                       {{41, 100}, {}, 0},  // Short rows, which the CPU pads.
                                       {{0}, {}, 0},
                                       {{5}, {}, 3}}};
  Optimizer optimizer(rule, {.max_grad_norm = 20.0,
                             .state_bits = storage.state_bits,
                             .execution = {.threads = threads},
                             .master_weights = storage.master_weights});
  std::deque<Tensor> weights;
  std::deque<Tensor> grads;
  for (const auto& [shape, grad_strides, offset] :
       std::span(layouts).first(every_layout ? layouts.size() : 1)) {
    const auto values = normal<double>(TensorView().with_shape(shape).size, weights.size());
    const std::string name = std::to_string(weights.size());
    const TensorView weight = weights.emplace_back(values, storage.dtype, device, offset).view();
    const TensorView grad = grads.emplace_back(values, storage.dtype, device, 2 * offset).view();
    optimizer.add(name, weight.with_shape(shape), grad.with_shape(shape, grad_strides));
  }
  Average& average = optimizer.follow(Ema{.decay = 0.75});
  for (unsigned step = 0; step < 3; ++step) {
    optimizer.step([&] {
      for (Tensor& grad : grads) {
        auto values = normal<double>(grad.view().size, 10 + step, 32);
        for (double& value : values) {
          value = std::round(value) / 64;
        }
        if (step == 1 && &grad == &grads.back()) {
          values.back() = INFINITY;
        }
        grad.set(values);
      }
    });
  }

  std::vector<double> all{optimizer.grad_norm(), static_cast<double>(optimizer.skipped_steps())};
  const auto append = [&](const std::vector<double>& more) {
    all.insert(all.end(), more.begin(), more.end());
  };
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const std::string name = std::to_string(i);
    append(weights[i].get());
    for (const Slot& slot : slots_of(rule, {.is_vector = layouts[i].shape.size() < 2})) {
      append(optimizer.state(name, slot.name));
    }
    const Tensor averaged(weights[i].get(), DType::float64, device);
    average.copy_to(name, averaged.view());
    append(averaged.get());
  }
  return all;
}

}  // namespace thalweg::test
