#include "standalone/whole_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

#include "plan/message.hpp"

namespace thalweg::standalone {
namespace {

/// Without this, a power cut after the rename could leave an empty file where a good one was.
bool reaches_the_disk(const std::filesystem::path& path) {
  const int file = ::open(path.c_str(), O_WRONLY | O_CLOEXEC);
  if (file < 0) {
    return false;
  }
  const bool synced = ::fsync(file) == 0;
  return ::close(file) == 0 && synced;
}

}  // namespace

void write_whole_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write) {
  std::filesystem::path partial = path;
  partial += message(".", std::random_device()(), ".partial");
  try {
    std::ofstream out(partial, std::ios::binary);
    if (out) {
      write(out);
      out.close();
    }
    if (!out || !reaches_the_disk(partial)) {
      throw std::system_error(errno, std::generic_category(), message("cannot write ", path));
    }
    std::filesystem::rename(partial, path);
  } catch (...) {
    std::error_code ignored;
    std::filesystem::remove(partial, ignored);
    throw;
  }
}

}  // namespace thalweg::standalone
