#include "thalweg/plane.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <numeric>
#include <sstream>

#include "devices.hpp"

namespace thalweg::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Floats = std::vector<float>;
using Exact = std::vector<long double>;

THALWEG_ON_DEVICES(PlaneTest);

Plane plane_of(Device device, const Floats& a, const Floats& b, const Floats& c) {
  return {{Array(a, device).view()}, {Array(b, device).view()}, {Array(c, device).view()}};
}

long double dot(const Exact& a, const Exact& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.L);
}

Exact less(Exact a, long double times, const Exact& b) {
  for (std::size_t i = 0; i < a.size(); ++i) {
    a[i] -= times * b[i];
  }
  return a;
}

Exact from(const Floats& origin, const Floats& w) {
  return less({w.begin(), w.end()}, 1, {origin.begin(), origin.end()});
}

std::string text_of(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

TEST_P(PlaneTest, MatchesGramSchmidtForCloseWeightsFarFromZero) {
  std::vector<Floats> w;
  std::vector<Array<float>> arrays;
  for (unsigned seed = 0; seed < 12; ++seed) {
    w.push_back(normal(3001, seed, 0.01));
    std::ranges::for_each(w.back(), [](float& value) { value += 100; });
    arrays.push_back(array(w.back()));
  }
  Projector projector(std::vector<std::string>(w.size(), "w"));
  for (const auto& [first, count] : {std::pair{0, 1000}, {1000, 0}, {1000, 2001}}) {
    Weights slices;
    for (const Array<float>& each : arrays) {
      slices.push_back(each.view(first, count));
    }
    Projector part(std::vector<std::string>(w.size(), "w"));
    part.add("slice", slices);
    projector.merge(part);
  }
  const Exact u = from(w[0], w[1]);
  const Exact v = less(from(w[0], w[2]), dot(from(w[0], w[2]), u) / dot(u, u), u);
  const std::vector<Position> positions = projector.positions();
  ASSERT_EQ(positions.size(), 9U);
  for (std::size_t i = 0; i < positions.size(); ++i) {
    const Exact d = from(w[0], w[i + 3]);
    const Exact rest = less(less(d, dot(d, u) / dot(u, u), u), dot(d, v) / dot(v, v), v);
    EXPECT_NEAR(positions[i].x, dot(d, u) / std::sqrt(dot(u, u)), 1e-12);
    EXPECT_NEAR(positions[i].y, dot(d, v) / std::sqrt(dot(v, v)), 1e-12);
    EXPECT_NEAR(positions[i].distance, std::sqrt(dot(rest, rest)), 1e-12);
  }
}

TEST_P(PlaneTest, ProjectsItsOwnPointsBack) {
  Plane plane = plane_of(device(), normal(140'000, 1), normal(140'000, 2), normal(140'000, 3));
  const auto out = array(std::vector<double>(140'000));
  plane.point(-7, 11, {out.view()});
  const Position position = plane.project({out.view()});
  EXPECT_NEAR(position.x, -7, 1e-12);
  EXPECT_NEAR(position.y, 11, 1e-12);
  EXPECT_EQ(position.distance, 0);
}

TEST_P(PlaneTest, RefusesAnchorsOnALine) {
  const auto error = [](const Floats& a, const Floats& b, const Floats& c) {
    return error_of([&] { plane_of(device(), a, b, c); });
  };
  EXPECT_THAT(error({0, 0}, {1, 1}, {2, 2}), HasSubstr("lie on a line"));
  EXPECT_THAT(error({1, 2}, {1, 2}, {5, 3}), HasSubstr("lie on a line"));
  const Floats a = normal(999, 1, 100);
  Floats b = normal(999, 2, 1e-3);
  Floats mean(999);
  for (std::size_t i = 0; i < a.size(); ++i) {
    b[i] += a[i];
    mean[i] = (a[i] + b[i]) / 2;
  }
  EXPECT_THAT(error(a, b, mean), HasSubstr("lie on a line"));
  EXPECT_THAT(error(mean, a, b), HasSubstr("lie on a line"));
}

TEST_P(PlaneTest, NamesWhatIsWrongWithWeights) {
  EXPECT_THAT(error_of([] {
                plane_of(device(), {0, 0}, {1, NAN}, {0, 1});
              }),
              HasSubstr("w2: tensor 0 holds"));
  EXPECT_THAT(error_of([] { plane_of(device(), {INFINITY, 0}, {1, 0}, {0, 1}); }), HasSubstr("w1: tensor 0"));
  EXPECT_THAT(error_of([] { plane_of(device(), {0, 0}, {1, 0}, {0, 1, 2}); }), HasSubstr("tensor 0 of w3"));
  Plane plane = plane_of(device(), {0, 0}, {1, 0}, {0, 1});
  EXPECT_THAT(error_of([&] { plane.point(0, 0, {}); }), HasSubstr("has 0 tensors"));
  EXPECT_THAT(error_of([&] { plane.point(NAN, 0, {array(Floats(2)).view()}); }), HasSubstr("finite"));
}

TEST_P(PlaneTest, EvaluatesPointsAtTheirTrueWeightsAndRestoresTheModel) {
  Plane plane = plane_of(device(), {0, 0, 0}, {3, 0, 0}, {5, 4, 0});
  const auto model = array<float>({1, 1, 5});
  const auto measure = [&]() -> Metrics {
    const Floats w = model.get();
    return {{"loss", w[0] * w[0] + w[1] * w[1] + w[2] * w[2]}, {"y", w[1]}};
  };
  std::pair<std::size_t, std::size_t> last;
  const Surface surface =
      plane.evaluate({model.view()}, measure,
                     {.grid = 5, .points = {{"live", {model.view()}}}, .progress = [&](auto... counts) {
                        last = {counts...};
                      }});
  EXPECT_THAT(model.get(), ElementsAre(1, 1, 5));
  EXPECT_THAT(last, testing::Pair(30, 30));
  EXPECT_DOUBLE_EQ(surface.grid.x.front(), -1);
  EXPECT_DOUBLE_EQ(surface.grid.x.back(), 6);
  EXPECT_NEAR(surface.at("y", 4, 0), 4.8, 1e-6);
  EXPECT_NEAR(surface.at("loss", 0, 4), 36.64, 1e-5);
  EXPECT_THAT(surface.markers[2].values, ElementsAre(41, 4));
  EXPECT_DOUBLE_EQ(surface.markers[3].position.distance, 5);
  EXPECT_THAT(surface.markers[3].values, ElementsAre(27, 1));
  EXPECT_THAT(surface.markers[3].plane_values, ElementsAre(2, 1));

  int calls = 0;
  const auto fickle = [&]() -> Metrics { return {{++calls < 9 ? "a" : "b", 0}}; };
  EXPECT_THAT(error_of([&] { static_cast<void>(plane.evaluate({model.view()}, fickle)); }),
              HasSubstr("same metrics"));
  EXPECT_THAT(model.get(), ElementsAre(1, 1, 5));
}

TEST(GridTest, IsNeverASliverAndChecksItsOptions) {
  const std::vector<Position> flat{{0, 0}, {30, 0}, {10, 1}};
  EXPECT_THAT(grid_around(flat, 2, 3, 0).y, ElementsAre(-4.5, 0.5, 5.5));
  EXPECT_THAT(error_of([&] { static_cast<void>(grid_around(flat, 1, 3, 0)); }), HasSubstr("grid is 1"));
  EXPECT_THAT(error_of([&] { static_cast<void>(grid_around(flat, 3, 3, NAN)); }), HasSubstr("margin is nan"));
}

// The Python tests draw the same fixture.
TEST(SurfaceTest, WritesVersionOne) {
  Plane plane = plane_of({}, {0, 0, 0}, {3, 0, 0}, {5, 4, 0});
  Floats w(3);
  const std::vector<Floats> further{{1, 1, 5}, {1, 3, 1}, {2, 2, 0.5}};
  const auto measure = [&]() -> Metrics {
    return {{"loss", w[0] * w[0] + w[1] * w[1] + w[2] * w[2]}, {"holed", w[0] > 7 && w[1] > 5 ? NAN : -w[0]}};
  };
  const Surface surface = plane.evaluate({std::span(w)}, measure,
                                         {.grid = 5,
                                          .margin = 0.5,
                                          .labels = {"</script>", "$x$", "\"é\\\n"},
                                          .points = {{"above", {std::span(further[0])}},
                                                     {"step 1", {std::span(further[1])}, "run"},
                                                     {"step 2", {std::span(further[2])}, "run"}}});
  const std::filesystem::path path = testing::TempDir() + std::to_string(std::random_device()()) + ".json";
  surface.save(path);
  EXPECT_EQ(text_of(path), text_of(THALWEG_FIXTURES "/surface-v1.json"));
  std::filesystem::remove(path);
  EXPECT_THAT(error_of([&] { surface.save("plane.png"); }), HasSubstr("thalweg plot"));
}

}  // namespace
}  // namespace thalweg::test
