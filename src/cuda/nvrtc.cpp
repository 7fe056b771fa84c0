#include "cuda/nvrtc.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <memory>

#include "plan/message.hpp"

namespace thalweg::cuda {
namespace {

/// The releases of CUDA whose NVRTC may compile the kernels, newest first.
constexpr std::array majors{14, 13, 12};

void* open_library(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW);
  return library != nullptr ? library : throw std::runtime_error(dlerror());
}

std::vector<std::string> names_to_try() {
  std::vector<std::string> names;
  const auto add = [&](const std::string& folder) {
    for (const int major : majors) {
      names.push_back(message(folder, "libnvrtc.so.", major));
    }
  };
  add("");
  std::stable_partition(names.begin(), names.end(), [](const std::string& name) {
    return dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr;
  });
  if (const char* home = std::getenv("CUDA_HOME"); home != nullptr && *home != 0) {
    add(message(home, "/lib64/"));
  }
  add("/usr/local/cuda/lib64/");
  return names;
}

}  // namespace

Nvrtc::Nvrtc(const std::string& library) : library_(open_library(library)) {
  check(version_(&release_.major, &release_.minor));
  int count = 0;
  check(count_capabilities_(&count));
  capabilities_.resize(count);
  check(get_capabilities_(capabilities_.data()));
  Dl_info file{};
  dladdr(reinterpret_cast<void*>(version_), &file);
  path_ = std::filesystem::path(file.dli_fname).lexically_normal();
  // NVRTC opens this by name when it compiles, and does not always look beside itself.
  dlopen(std::filesystem::path(path_).replace_filename("libnvrtc-builtins.so." + release_.text()).c_str(),
         RTLD_NOW);
}

std::vector<Nvrtc> Nvrtc::installed() {
  if (const char* chosen = std::getenv("THALWEG_NVRTC"); chosen != nullptr && *chosen != 0) {
    try {
      return {Nvrtc(chosen)};
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(message("THALWEG_NVRTC is ", chosen, ", which is not NVRTC: ", error.what()));
    }
  }
  std::vector<Nvrtc> found;
  for (const std::string& name : names_to_try()) {
    if (dlopen(name.c_str(), RTLD_NOW) != nullptr) {
      found.emplace_back(name);
    }
  }
  return found;
}

Nvrtc Nvrtc::find(Release driver, int capability) {
  const auto fault_of = [&](const Nvrtc& nvrtc) {
    const std::string which = message("NVRTC ", nvrtc.release_.text(), " (", nvrtc.path_, ")");
    if (nvrtc.release_ < Release{12, 1}) {
      return which + " is too old";
    }
    if (nvrtc.release_.major > driver.major) {
      return message(which, " is too new for the driver, which serves CUDA ", driver.text());
    }
    return nvrtc.capabilities_.front() > capability
               ? message(which, " no longer compiles for sm_", capability)
               : std::string();
  };
  const std::vector<Nvrtc> all = installed();
  for (const Nvrtc& nvrtc : all) {
    if (fault_of(nvrtc).empty()) {
      return nvrtc;
    }
  }
  const bool newest = driver.major >= 13 && capability >= 75;
  throw std::runtime_error(
      message(all.empty() ? "NVRTC, which compiles the GPU's kernels, was not found" : fault_of(all.front()),
              ". Install PyTorch or the CUDA toolkit for CUDA ", newest ? 13 : 12,
              ". Or run `pip install nvidia-cuda-nvrtc", newest ? "" : "-cu12",
              "`, and set THALWEG_NVRTC to the path of its libnvrtc.so"));
}

void Nvrtc::check(int status) const {
  if (status != 0) {
    throw std::runtime_error(message("NVRTC failed: ", error_string_(status)));
  }
}

std::string Nvrtc::read(void* program, Output output) const {
  std::size_t size = 0;
  check(output.size(program, &size));
  std::string bytes(size, 0);
  check(output.get(program, bytes.data()));
  return bytes;
}

std::string Nvrtc::compile(const Source& source, int capability) const {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : embedded_headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  void* program = nullptr;
  check(create_(&program, source.text.c_str(), (source.name + ".cu").c_str(), static_cast<int>(names.size()),
                texts.data(), names.data()));
  const std::unique_ptr<void*, decltype(destroy_)> owner(&program, destroy_);

  const auto above = std::ranges::upper_bound(capabilities_, capability);
  const int known = above == capabilities_.begin() ? capability : *(above - 1);
  const std::string architecture =
      message("--gpu-architecture=", known == capability ? "sm_" : "compute_", known);
  const std::string resident = message("-DTHALWEG_RESIDENT=", source.resident);
  std::vector options{architecture.c_str(),
                      resident.c_str(),
                      "--std=c++20",
                      "--device-as-default-execution-space",
                      "--ptxas-options=--warn-on-spills",
                      "--fmad=false",  // With no fused multiply-adds, a GPU gives the CPU's bits.
                      source.flushes ? "--ftz=true" : "--ftz=false"};
  if (release_ >= Release{12, 9}) {
    options.push_back("--no-cache");  // What comes from NVRTC's own cache has no log to show a spill.
  }
  const int status = compile_(program, static_cast<int>(options.size()), options.data());
  const std::string log = read(program, log_);
  if (status != 0) {
    throw std::runtime_error(message("NVRTC ", release_.text(), " could not compile ", source.name, " (",
                                     error_string_(status), "):\n", log.c_str()));
  }
  if (source.resident > 1 && log.find("spill") != std::string::npos) {
    return compile({source.name, source.text, source.flushes, source.resident - 1}, capability);
  }
  return read(program, known == capability ? cubin_ : ptx_);
}

}  // namespace thalweg::cuda
