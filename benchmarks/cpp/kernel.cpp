// One kernel alone: AdamW on one tensor and one thread, for each instruction set and storage. The small
// tensor stays in the second-level cache, so it shows the arithmetic; the large one shows the memory. To
// profile one:
//
//   perf record thalweg_kernel --benchmark_filter=avx2/bf16,8-bit/matrix/cache

#include <benchmark/benchmark.h>

#include <cmath>
#include <random>
#include <thalweg/thalweg.hpp>

namespace {

using thalweg::DType;
using thalweg::TensorView;

struct Case {
  std::string instruction_set;
  DType dtype;
  int state_bits;
  bool channels_last;
  std::int64_t rows;
};

constexpr std::int64_t channels = 256;
constexpr std::int64_t row_length = channels * 9;

/// Memory for any floating dtype, aligned as PyTorch aligns it.
class Tensor {
 public:
  Tensor(const std::vector<float>& values, DType dtype)
      : lines_(values.size() * size_of(dtype) / sizeof(Line)) {
    view_.data = lines_.data();
    view_.dtype = dtype;
    view_.size = std::ssize(values);
    thalweg::Engine().combine(std::array{TensorView(std::span(values))}, std::array{1.0}, view_);
  }

  [[nodiscard]] const TensorView& view() const { return view_; }

  [[nodiscard]] std::vector<float> values() const {
    std::vector<float> result(view_.size);
    thalweg::Engine().combine(std::array{view_}, std::array{1.0}, std::span(result));
    return result;
  }

 private:
  struct alignas(64) Line {
    std::array<char, 64> bytes;
  };

  std::vector<Line> lines_;
  TensorView view_;
};

void adamw(benchmark::State& state, const Case& c) {
  thalweg::set_instruction_set(c.instruction_set);
  std::vector<float> values(c.rows * row_length);
  const Tensor weight(values, c.dtype);
  std::minstd_rand random;
  std::normal_distribution<float> draw;
  for (float& value : values) {
    value = draw(random);
    value += std::copysign(1e-3F, value);
  }
  const Tensor grad(values, c.dtype);

  const std::array<std::int64_t, 4> shape{c.rows, channels, 3, 3};
  const std::array<std::int64_t, 4> channels_last{row_length, 1, 3 * channels, channels};
  const auto strides = std::span(channels_last).first(c.channels_last ? 4 : 0);
  thalweg::Optimizer optimizer(thalweg::AdamW{}, {.state_bits = c.state_bits, .execution = {.threads = 1}});
  optimizer.add("w", weight.view().with_shape(shape, strides), grad.view().with_shape(shape, strides));

  optimizer.step();  // Adam's first step is the rate, against the gradient's sign.
  const std::vector<float> stepped = weight.values();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!(std::abs(stepped[i] + std::copysign(1e-3F, values[i])) < 1e-5F)) {
      state.SkipWithError("the result is not AdamW's");
      return;
    }
  }
  for ([[maybe_unused]] const auto iteration : state) {
    optimizer.step();
  }
  using benchmark::Counter;
  state.counters["element"] = {static_cast<double>(values.size()),
                               Counter::kIsIterationInvariantRate | Counter::kInvert};
}

}  // namespace

int main(int argc, char** argv) {
  const std::array<std::tuple<const char*, DType, int>, 5> storages{{{"float32", DType::float32, 32},
                                                                     {"bf16", DType::bfloat16, 32},
                                                                     {"fp16", DType::float16, 32},
                                                                     {"float32,8-bit", DType::float32, 8},
                                                                     {"bf16,8-bit", DType::bfloat16, 8}}};
  for (const std::string& set : thalweg::instruction_sets()) {
    for (const auto& [storage, dtype, bits] : storages) {
      for (int channels_last = 0; channels_last <= static_cast<int>(bits == 8); ++channels_last) {
        for (const auto& [where, rows] : {std::pair{"cache", 16}, {"memory", 16'384}}) {
          const std::string name =
              set + "/" + storage + (channels_last != 0 ? "/channels-last/" : "/matrix/") + where;
          benchmark::RegisterBenchmark(name.c_str(), adamw, Case{set, dtype, bits, channels_last != 0, rows});
        }
      }
    }
  }
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
