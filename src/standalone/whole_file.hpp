#pragma once

#include <filesystem>
#include <functional>
#include <ostream>

namespace thalweg::standalone {

/// Lets `write` fill a file beside `path`, and renames that onto it. After any failure, which throws
/// std::runtime_error, `path` is as it was and nothing else is left.
void write_whole_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);

}  // namespace thalweg::standalone
