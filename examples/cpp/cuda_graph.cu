// Fits a million weights on the GPU. The gradient, clipping, Adam and an EMA are captured as one CUDA graph.

#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <thalweg/thalweg.hpp>

namespace {

constexpr int count = 1 << 20;

__host__ __device__ float target(int i) { return static_cast<float>(i % 100) / 100; }

__global__ void fill_gradient(const float* weights, float* gradient) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  gradient[i] = weights[i] - target(i);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(status));
  }
}

/// Returns the average's largest error.
float fit() {
  float* memory = nullptr;
  cudaStream_t stream = nullptr;
  check(cudaMalloc(&memory, 2 * count * sizeof(float)));
  check(cudaStreamCreate(&stream));
  const std::span<float> weights(memory, count);
  const std::span<float> gradient(memory + count, count);
  check(cudaMemsetAsync(weights.data(), 0, weights.size_bytes(), stream));

  const auto gpu = thalweg::Device::cuda(0);
  thalweg::Optimizer optimizer(thalweg::Adam{.lr = 0.01},
                               {.max_grad_norm = 100, .execution = {.stream = [=](int) { return stream; }}});
  optimizer.add("weights", {weights, gpu}, {gradient, gpu});
  thalweg::Average& ema = optimizer.follow(thalweg::Ema{.decay = 0.99});
  const auto step = [&] {
    fill_gradient<<<count / 256, 256, 0, stream>>>(weights.data(), gradient.data());
    check(cudaGetLastError());
    optimizer.step();
  };

  step();  // The first step allocates, so it comes before the capture.
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  step();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&replay, graph));
  for (int i = 0; i < 2000; ++i) {
    check(cudaGraphLaunch(replay, stream));
  }

  ema.copy_to("weights", {weights, gpu});
  std::vector<float> result(count);
  check(cudaMemcpyAsync(result.data(), weights.data(), weights.size_bytes(), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaGraphExecDestroy(replay));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));
  check(cudaFree(memory));
  float worst = 0;
  for (int i = 0; i < count; ++i) {
    worst = thalweg::rules::maximum(worst, std::abs(result[i] - target(i)));
  }
  return worst;
}

}  // namespace

int main() try {
  if (thalweg::cuda_device_count() == 0) {
    std::fputs("This example needs an NVIDIA GPU and its driver, and found none.\n", stderr);
    return 77;
  }
  const float worst = fit();
  std::printf("largest error: %.1e\n", worst);
  return worst < 0.01 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
