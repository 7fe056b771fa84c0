#include "standalone/state_file.hpp"

#include <bit>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <string_view>
#include <system_error>

#include "plan/message.hpp"
#include "plan/order.hpp"
#include "standalone/whole_file.hpp"

namespace thalweg::standalone {

/// The CRC-32 of zlib and PNG, eight bytes at a time.
class Crc32 {
 public:
  void add(std::string_view bytes) {
    std::size_t i = 0;
    for (; i + tables.size() <= bytes.size(); i += tables.size()) {
      std::uint32_t crc = 0;
      for (std::size_t k = tables.size(); k-- > 0;) {  // Only the last four wait for the state.
        const std::uint32_t carried = k < 4 ? state_ >> (8 * k) : 0;
        crc ^= tables[tables.size() - 1 - k][(carried ^ static_cast<unsigned char>(bytes[i + k])) & 0xff];
      }
      state_ = crc;
    }
    for (; i < bytes.size(); ++i) {
      state_ = (state_ >> 8) ^ tables[0][(state_ ^ static_cast<unsigned char>(bytes[i])) & 0xff];
    }
  }
  [[nodiscard]] std::array<char, 4> bytes() const { return std::bit_cast<std::array<char, 4>>(~state_); }

 private:
  static constexpr auto tables = [] {
    std::array<std::array<std::uint32_t, 256>, 16> result{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t crc = byte;
      for (auto& table : result) {
        for (int bit = 0; bit < 8; ++bit) {
          crc = (crc >> 1) ^ ((crc & 1) * 0xedb88320U);
        }
        table[byte] = crc;
      }
    }
    return result;
  }();

  std::uint32_t state_ = 0xffffffffU;
};

namespace {

static_assert(std::endian::native == std::endian::little, "the file holds little-endian numbers as they lie");

constexpr std::string_view magic = "thalweg state ";
constexpr std::string_view end_of_list = "end";

/// Escapes all that could break a line or a terminal.
std::string printable(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    result += byte < 0x20 || byte > 0x7e || c == '\\'
                  ? message("\\x", std::hex, std::setw(2), std::setfill('0'), int{byte})
                  : std::string(1, c);
  }
  return result;
}

std::string line_of(const Record& record) {
  const TensorView view = record.tensor->view();
  return message(printable(record.name), " ", view.dtype, " ", core::shape_text(view),
                 record.transposed ? " transposed" : "");
}

void check_counts(const Record& record, const std::vector<char>& bytes) {
  for (std::size_t i = 0; i < record.counts; ++i) {
    double count = 0;
    std::memcpy(&count, &bytes[i * sizeof count], sizeof count);
    if (!(count >= 0 && count <= 0x1p53 && count == std::floor(count))) {
      throw std::runtime_error(
          message("its \"", printable(record.name), "\" holds the impossible count ", count));
    }
  }
}

}  // namespace

void write_state_file(const std::filesystem::path& path, int version, std::span<const Record> records,
                      const Execution& execution) {
  write_whole_file(path, [&](std::ostream& out) {
    Crc32 crc;
    const auto put = [&](std::string_view bytes) {
      crc.add(bytes);
      out << bytes;
    };
    put(message(magic, version, "\n"));
    for (const Record& record : records) {
      put(line_of(record) + "\n");
    }
    put(message(end_of_list, "\n"));
    std::string bytes;
    for (const Record& record : records) {
      bytes.resize(record.tensor->bytes());
      record.tensor->read(bytes.data(), execution);
      put(bytes);
    }
    out.write(crc.bytes().data(), 4);
  });
}

class StateFile::Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : in_(path, std::ios::binary) {
    if (!in_) {
      throw std::system_error(errno, std::generic_category(), message("cannot load ", path));
    }
  }

  /// Stops a little past the length that is expected, which is enough to show how the line differs.
  std::string line(std::size_t expected_length) {
    std::string text;
    for (char c = 0; text.size() < expected_length + 200 && (read({&c, 1}), c != '\n');) {
      text += c;
    }
    return text;
  }

  void expect_line(std::string_view expected) {
    if (const std::string found = line(expected.size()); found != expected) {
      const bool weights_differ = (found == end_of_list && expected.starts_with("weights/")) ||
                                  (expected == end_of_list && found.starts_with("weights/"));
      throw std::runtime_error(message(
          "it does not match: it has \"", printable(found), "\" where \"", expected, "\" should be",
          weights_differ ? ". Load it with the parameters and the Contents that it was saved with" : ""));
    }
  }

  void read(std::span<char> bytes) {
    if (!in_.read(bytes.data(), static_cast<std::streamsize>(bytes.size()))) {
      throw std::runtime_error(in_.bad() ? std::generic_category().message(errno) : "it is cut short");
    }
    crc_.add({bytes.data(), bytes.size()});
  }

  void expect_end() {
    const auto expected = crc_.bytes();
    std::array<char, 4> found{};
    read(found);
    if (found != expected || in_.peek() != std::istream::traits_type::eof()) {
      throw std::runtime_error("it is damaged: its checksum does not match its contents");
    }
  }

 private:
  std::ifstream in_;
  Crc32 crc_;
};

template <class Action>
auto StateFile::naming_the_file(const Action& action) const {
  try {
    return action();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(message("cannot load ", path_, ": ", error.what()));
  }
}

StateFile::StateFile(std::filesystem::path path, int newest)
    : path_(std::move(path)), reader_(std::make_unique<Reader>(path_)) {
  version_ = naming_the_file([&] {
    for (const char expected : magic) {
      char found = 0;
      reader_->read({&found, 1});
      if (found != expected) {
        throw std::runtime_error("it is not a Thalweg state file");
      }
    }
    const std::string found = reader_->line(1);
    for (int version = 1; version <= newest; ++version) {
      if (found == std::to_string(version)) {
        return version;
      }
    }
    throw std::runtime_error(message("its format is version ", printable(found),
                                     " and this release reads up to version ", newest));
  });
}

StateFile::~StateFile() = default;

std::vector<std::vector<char>> StateFile::read(std::span<const Record> records) {
  return naming_the_file([&] {
    for (const Record& record : records) {
      reader_->expect_line(line_of(record));
    }
    reader_->expect_line(end_of_list);
    std::vector<std::vector<char>> contents;
    for (const Record& record : records) {
      reader_->read(contents.emplace_back(record.tensor->bytes()));
    }
    reader_->expect_end();
    for (std::size_t i = 0; i < records.size(); ++i) {
      check_counts(records[i], contents[i]);
    }
    return contents;
  });
}

void restore(std::span<const Record> records, const std::vector<std::vector<char>>& contents,
             const Execution& execution) {
  for (std::size_t i = 0; i < records.size(); ++i) {
    records[i].tensor->write(contents[i].data(), execution);
  }
}

}  // namespace thalweg::standalone
