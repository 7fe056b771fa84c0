#include "api/whole_file.hpp"

#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

#include "core/message.hpp"

namespace thalweg::api {

void write_whole_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write) {
  std::filesystem::path partial = path;
  partial += message(".", std::random_device()(), ".partial");
  try {
    std::ofstream out(partial, std::ios::binary);
    if (out) {
      write(out);
      out.close();
    }
    if (!out) {
      throw std::system_error(errno, std::generic_category(), message("cannot write ", path));
    }
    std::filesystem::rename(partial, path);
  } catch (...) {
    std::error_code ignored;
    std::filesystem::remove(partial, ignored);
    throw;
  }
}

}  // namespace thalweg::api
