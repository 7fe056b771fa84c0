#include "cuda/sources.hpp"

#include "kernels/stage.hpp"
#include "plan/message.hpp"

namespace thalweg::cuda {
namespace {

/// A kernel that hands its argument to `function` of `header`.
template <class Arguments>
Source kernel(const std::string& name, const char* header, const std::string& function, const char* arguments,
              int resident = 2) {
  return {"thalweg_" + name,
          message("#include \"cuda/device/", header, ".hpp\"\n",                                            //
                  "using namespace thalweg;\n",                                                             //
                  "using namespace thalweg::cuda;\n",                                                       //
                  "static_assert(sizeof(", arguments, ") == ", sizeof(Arguments), ");\n",                   //
                  "static_assert(sizeof(core::Job) == ", sizeof(core::Job), ");\n",                         //
                  "extern \"C\" __global__ void __launch_bounds__(threads_per_block, THALWEG_RESIDENT)\n",  //
                  "thalweg_", name, "(const THALWEG_IN_PLACE ", arguments, " arguments) {\n",               //
                  "  ", function, "(arguments);\n}\n"),
          false, resident};
}

Source source(Common common) {
  switch (common) {
    case Common::small_upload:
      return kernel<SmallUpload>("upload", "prologue", "upload", "SmallUpload");
    case Common::large_upload:
      return kernel<LargeUpload>("upload_large", "prologue", "upload", "LargeUpload");
    case Common::decide:
      return kernel<DecideArguments>("decide", "prologue", "decide", "DecideArguments");
    case Common::squares:
      return kernel<SquaresArguments>("squares", "sums", "squares", "SquaresArguments", 4);
    case Common::sum:
      return kernel<SumArguments>("sum", "sums", "sum", "SumArguments");
    case Common::combine:
      return kernel<CombineArguments>("combine", "sums", "combine", "CombineArguments");
    default:
      return kernel<GramArguments>("gram", "sums", "gram", "GramArguments");
  }
}

Source source(Prologue prologue) {
  Source made;
  core::with_rule(prologue.rule, [&]<class R>() {
    static_assert(sizeof(R) <= sizeof(Options::rule) && std::is_trivially_copyable_v<R>);
    made = kernel<PrologueArguments>(message("prologue_", R::name), "prologue",
                                     message("prologue<", prologue.rule, ", ", sizeof(R), ">"),
                                     "PrologueArguments");
  });
  return made;
}

/// What a profiler shows.
std::string name_of(const Variant& variant) {
  std::string name = "average";
  core::with_rule(variant.rule, [&]<class R>() { name = message("step_", R::name); });
  name += message("_", thalweg::name_of(variant.weight));
  if (variant.grad != variant.weight) {
    name += message("_grad_", thalweg::name_of(variant.grad));
  }
  for (const Format format : {variant.remainder, variant.states[0], variant.states[1], variant.states[2]}) {
    name += format != Format::none ? message("_", traits_of(format).name) : "";
  }
  return message(name, variant.averages ? "_averaged" : "",
                 variant.taps != 0 ? message("_taps", int{variant.taps}) : "",
                 variant.strided       ? "_strided"
                 : variant.packet == 1 ? "_unaligned"
                                       : "");
}

Source source(const Variant& variant) {
  const auto format = [](Format f) { return message("Format::", traits_of(f).name); };
  const std::string function =
      message("pass<Variant{", variant.rule, ", DType::", thalweg::name_of(variant.weight),
              ", DType::", thalweg::name_of(variant.grad), ", ", format(variant.remainder), ", {",
              format(variant.states[0]), ", ", format(variant.states[1]), ", ", format(variant.states[2]),
              "}, ", variant.averages, ", ", int{variant.width}, ", ", int{variant.packet}, ", ",
              int{variant.taps}, ", ", int{variant.turned}, ", ", variant.strided, "}>");
  const bool light = variant.weight != DType::float64 && variant.packet > 1;
  Source made = kernel<PassArguments>(name_of(variant), "pass", function, "PassArguments", light ? 4 : 2);
  made.flushes = true;
  return made;
}

}  // namespace

Source source_of(const Recipe& recipe) {
  return std::visit([](const auto& chosen) { return source(chosen); }, recipe);
}

}  // namespace thalweg::cuda
