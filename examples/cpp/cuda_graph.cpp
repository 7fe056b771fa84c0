// Fits a million weights on the GPU. The gradient, clipping, Adam and an EMA are captured as one CUDA graph.

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdio>
#include <thalweg/thalweg.hpp>

namespace {

constexpr int count = 1 << 20;

float target(int i) { return static_cast<float>(i % 100) / 100; }

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(status));
  }
}

/// Returns the average's largest error.
float fit() {
  void* memory = nullptr;
  cudaStream_t stream = nullptr;
  check(cudaMalloc(&memory, 3 * count * sizeof(float)));
  check(cudaStreamCreate(&stream));
  const std::span<float> weights(static_cast<float*>(memory), count);
  const std::span<float> gradient(weights.data() + count, count);
  const std::span<float> targets(gradient.data() + count, count);
  check(cudaMemsetAsync(weights.data(), 0, weights.size_bytes(), stream));
  std::vector<float> on_cpu(count);
  for (int i = 0; i < count; ++i) {
    on_cpu[i] = target(i);
  }
  check(cudaMemcpyAsync(targets.data(), on_cpu.data(), targets.size_bytes(), cudaMemcpyHostToDevice, stream));

  const thalweg::Execution on_stream{.stream = [=](int /*device*/) { return stream; }};
  const auto gpu = thalweg::Device::cuda(0);
  thalweg::Optimizer optimizer(thalweg::Adam{.lr = 0.01}, {.max_grad_norm = 100, .execution = on_stream});
  optimizer.add("weights", {weights, gpu}, {gradient, gpu});
  thalweg::Average& ema = optimizer.follow(thalweg::Ema{.decay = 0.99});
  thalweg::Engine engine;
  const std::array<thalweg::TensorView, 2> terms{{{weights, gpu}, {targets, gpu}}};
  const auto step = [&] {
    engine.combine(terms, std::array{1.0, -1.0}, {gradient, gpu}, on_stream);  // Your own kernels go here.
    optimizer.step();
  };

  step();  // The first step compiles and allocates, so it comes before the capture.
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  step();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&replay, graph, 0));
  for (int i = 0; i < 2000; ++i) {
    check(cudaGraphLaunch(replay, stream));
  }

  ema.copy_to("weights", {weights, gpu});
  check(cudaMemcpyAsync(on_cpu.data(), weights.data(), weights.size_bytes(), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaGraphExecDestroy(replay));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));
  check(cudaFree(memory));
  float worst = 0;
  for (int i = 0; i < count; ++i) {
    worst = thalweg::rules::maximum(worst, std::abs(on_cpu[i] - target(i)));
  }
  return worst;
}

}  // namespace

int main() try {
  if (thalweg::cuda_device_count() == 0) {
    const thalweg::CudaInfo found = thalweg::cuda_info();
    std::fprintf(stderr, "This example needs a GPU.\nDriver: %s\nNVRTC: %s\n", found.driver.c_str(),
                 found.nvrtc.c_str());
    return 77;
  }
  const float worst = fit();
  std::printf("largest error: %.1e\n", worst);
  return worst < 0.01 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
