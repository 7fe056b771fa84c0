#include <cmath>
#include <cstdio>
#include <thalweg/thalweg.hpp>

int main() {
  std::array x{0.0};
  const auto parabola = [](auto at, auto gradient) {
    gradient[0] = 2 * (at[0] - 3);
    return (at[0] - 3) * (at[0] - 3);
  };
  thalweg::minimize(parabola, std::span(x), thalweg::Adam{.lr = 0.1});
  std::printf("x = %g; NVRTC %s\n", x[0], thalweg::cuda_info().nvrtc.c_str());
  return std::abs(x[0] - 3) < 1e-6 ? 0 : 1;
}
