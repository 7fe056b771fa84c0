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
    case Common::sum_pairs:
      return kernel<PairsArguments>("sum_pairs", "reduction", "sum_pairs", "PairsArguments");
    case Common::totals:
      return kernel<ReductionArguments>("totals", "reduction", "totals", "ReductionArguments");
    case Common::records:
      return kernel<PassArguments>("records", "pass", "add_up_records", "PassArguments");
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

Source source(Advance advance) {
  return kernel<AdvanceArguments>(message("advance_", advance.rule), "prologue",
                                  message("advance<", advance.rule, ">"), "AdvanceArguments");
}

Source source(Conversion conversion) {
  const char* plain = thalweg::name_of(conversion.plain);
  const char* format = traits_of(conversion.format).name;
  const char* way = std::array{"decode", "encode", "add"}.at(static_cast<std::size_t>(conversion.way));
  Source made = kernel<ConvertArguments>(
      message(way, "_", plain, "_", format, conversion.packet == 1 ? "_unaligned" : ""), "convert",
      message("convert<DType::", plain, ", Format::", format, ", core::Conversion::", way, ", ",
              conversion.packet, ">"),
      "ConvertArguments", conversion.packet == 1 ? 2 : 4);
  made.flushes = true;
  return made;
}

/// The end of the name that a profiler shows.
std::string suffix_of(const Variant& variant) {
  std::string name = message("_", thalweg::name_of(variant.weight));
  if (variant.grad != variant.weight) {
    name += message("_grad_", thalweg::name_of(variant.grad));
  }
  for (const Format format : {variant.remainder, variant.states[0], variant.states[1], variant.states[2]}) {
    name += format != Format::none ? message("_", traits_of(format).name) : "";
  }
  return message(name, variant.averages ? "_averaged" : "", variant.by_row ? "_by_row" : "",
                 variant.records ? "_recorded" : "",
                 variant.taps != 0 ? message("_taps", int{variant.taps}) : "",
                 variant.strided       ? "_strided"
                 : variant.packet == 1 ? "_unaligned"
                                       : "");
}

/// As a C++ expression.
std::string text_of(const Variant& variant) {
  const auto format = [](Format f) { return message("Format::", traits_of(f).name); };
  return message("Variant{", variant.rule, ", DType::", thalweg::name_of(variant.weight),
                 ", DType::", thalweg::name_of(variant.grad), ", ", format(variant.remainder), ", {",
                 format(variant.states[0]), ", ", format(variant.states[1]), ", ", format(variant.states[2]),
                 "}, ", variant.averages, ", ", int{variant.width}, ", ", int{variant.packet}, ", ",
                 int{variant.taps}, ", ", int{variant.transposed}, ", ", variant.strided, ", ",
                 variant.by_row, ", ", variant.records, "}");
}

int resident_blocks(const Variant& variant) {
  return variant.weight != DType::float64 && variant.packet > 1 && !variant.records ? 4 : 2;
}

Source source(const Variant& variant) {
  std::string name = "average";
  core::with_rule(variant.rule, [&]<class R>() { name = message("step_", R::name); });
  Source made =
      kernel<PassArguments>(name + suffix_of(variant), "pass", message("pass<", text_of(variant), ">"),
                            "PassArguments", resident_blocks(variant));
  made.flushes = true;
  return made;
}

Source source(const PhaseVariant& variant) {
  constexpr std::array names{"lines", "gather", "factors", "updates", "distances"};
  const char* phase = names.at(static_cast<std::size_t>(variant.phase));
  const bool reads_tensors = variant.tiled || variant.phase >= core::Phase::updates;
  const std::string name = message(
      "reduction_", phase,
      reads_tensors ? suffix_of(variant.tensors) : message("_", thalweg::name_of(variant.tensors.grad)),
      variant.tiled ? "_tiled" : "", variant.reads_weights ? "_with_weights" : "",
      variant.sliced ? "_sliced" : "");
  const std::string function =
      message("reduce<PhaseVariant{core::Phase::", phase, ", ", text_of(variant.tensors), ", ", variant.tiled,
              ", ", variant.reads_weights, ", ", variant.sliced, "}>");
  // With fewer registers, a tile's second row is loaded only after the first is summed. One of 16 bits is too
  // little.
  const bool needs_registers = variant.tiled && is_16_bit_float(variant.tensors.grad);
  const int resident = std::min(resident_blocks(variant.tensors), needs_registers ? 3 : 4);
  Source made = kernel<ReductionArguments>(name, "reduction", function, "ReductionArguments", resident);
  made.flushes = true;
  return made;
}

}  // namespace

Source source_of(const Recipe& recipe) {
  return std::visit([](const auto& chosen) { return source(chosen); }, recipe);
}

}  // namespace thalweg::cuda
