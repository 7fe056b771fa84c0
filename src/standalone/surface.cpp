#include "thalweg/surface.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "plan/message.hpp"
#include "standalone/whole_file.hpp"

namespace thalweg {
namespace {

std::string json(double number) {
  std::array<char, 32> text{};
  return std::isfinite(number) ? std::string(text.data(), std::to_chars(text.begin(), text.end(), number).ptr)
                               : "null";
}

std::string json(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string result = "\"";
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte < ' ' || byte == '"' || byte == '\\') {
      result += {'\\', 'u', '0', '0', digits[byte / 16], digits[byte % 16]};
    } else {
      result += character;
    }
  }
  return result + '"';
}

template <class Item>
std::string joined(std::size_t count, std::string_view separator, const Item& item) {
  std::string result;
  for (std::size_t i = 0; i < count; ++i) {
    result += i > 0 ? separator : "";
    result += item(i);
  }
  return result;
}

std::string json(std::span<const double> numbers) {
  return '[' + joined(numbers.size(), ", ", [&](std::size_t i) { return json(numbers[i]); }) + ']';
}

std::string json(const Marker& marker, const std::vector<std::string>& metrics) {
  const auto named = [&](const std::vector<double>& values) {
    if (values.size() != metrics.size()) {
      refuse("marker \"", marker.label, "\" has ", values.size(), " values for ", metrics.size(), " metrics");
    }
    return joined(values.size(), ", ",
                  [&](std::size_t i) { return json(metrics[i]) + ": " + json(values[i]); });
  };
  return message(R"({"label": )", json(marker.label), R"(, "anchor": )", marker.anchor ? "true" : "false",
                 R"(, "trajectory": )", marker.trajectory.empty() ? "null" : json(marker.trajectory),
                 R"(, "x": )", json(marker.position.x), R"(, "y": )", json(marker.position.y),
                 R"(, "distance": )", json(marker.position.distance), R"(, "values": {)",
                 named(marker.values), R"(}, "plane_values": {)", named(marker.plane_values), "}}");
}

}  // namespace

double Surface::at(std::string_view metric, std::size_t row, std::size_t column) const {
  const auto found = std::ranges::find(metrics, metric);
  if (found == metrics.end()) {
    refuse("the surface has no metric \"", metric, "\"");
  }
  if (row >= grid.y.size() || column >= grid.x.size()) {
    refuse("cell (", row, ", ", column, ") is outside ", grid.y.size(), " rows of ", grid.x.size());
  }
  return values.at(found - metrics.begin()).at(row * grid.x.size() + column);
}

void Surface::save(const std::filesystem::path& path) const {
  if (path.extension() != ".json") {
    refuse(path, " must end in .json; `thalweg plot` draws pictures from that file");
  }
  const std::size_t columns = grid.x.size();
  if (values.size() != metrics.size() || std::ranges::any_of(values, [&](const auto& cells) {
        return cells.size() != columns * grid.y.size();
      })) {
    refuse("the surface needs one value for each metric and cell");
  }
  const auto table = [&](std::size_t metric) {
    const auto row = [&](std::size_t i) {
      return json(std::span(values[metric]).subspan(i * columns, columns));
    };
    return json(metrics[metric]) + ": [\n   " + joined(grid.y.size(), ",\n   ", row) + ']';
  };
  standalone::write_whole_file(path, [&](std::ostream& out) {
    out << "{\"format\": \"thalweg-surface\", \"version\": 1,\n \"x\": " << json(grid.x)
        << ",\n \"y\": " << json(grid.y) << ",\n \"values\": {\n  " << joined(metrics.size(), ",\n  ", table)
        << "},\n \"markers\": [\n  "
        << joined(markers.size(), ",\n  ", [&](std::size_t i) { return json(markers[i], metrics); })
        << "]}\n";
  });
}

}  // namespace thalweg
