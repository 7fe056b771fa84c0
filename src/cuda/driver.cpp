#include "cuda/driver.hpp"

#include "plan/message.hpp"

namespace thalweg::cuda {
namespace {

[[noreturn]] void need_a_driver(const std::string& reason) {
  throw std::runtime_error(reason + ". To step on a GPU, install NVIDIA's driver, release 525 or later");
}

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    need_a_driver(message("NVIDIA's driver was not found (", dlerror(), ")"));
  }
  // An old driver lacks some of the other calls.
  int (*get_version)(int*) = Symbol(library, "cuDriverGetVersion");
  int version = 0;
  const int status = get_version(&version);
  const Release release{version / 1000, version % 1000 / 10};
  if (status == 0 && release.major < 12) {
    need_a_driver("NVIDIA's driver serves only CUDA " + release.text());
  }
  const Driver found{library, release};
  if (status != 0) {
    need_a_driver(message("libcuda.so.1 is a stub or is broken (CUDA error ", status, ")"));
  }
  found.check(found.init(0), "starting NVIDIA's driver");
  return found;
}

}  // namespace

void Driver::check(int status, const char* doing) const {
  if (status != 0) {
    const char* text = nullptr;
    error_string(status, &text);
    throw std::runtime_error(message("CUDA failed while ", doing, ": ",
                                     text != nullptr ? text : "unknown error", " (", status, ")"));
  }
}

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

}  // namespace thalweg::cuda
