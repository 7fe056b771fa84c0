#include <algorithm>
#include <cctype>
#include <span>
#include <stdexcept>

#include "ptx.hpp"

namespace thalweg::mock_driver {
namespace {

using Kind = Instruction::Kind;
using Words = std::vector<std::string>;

/// Names and numbers, and each mark of `{}[]();:@!` by itself. Commas, plus signs and comments are dropped.
Words words_of(std::string_view text) {
  const auto in_word = [](char c) {
    return std::isalnum(c) != 0 || std::string_view("_.$%-").find(c) != std::string_view::npos;
  };
  Words words;
  for (std::size_t i = 0; i < text.size();) {
    if (text.substr(i, 2) == "//") {
      i = text.find('\n', i);
    } else if (in_word(text[i])) {
      const std::size_t end = std::find_if_not(text.begin() + i, text.end(), in_word) - text.begin();
      words.emplace_back(text.substr(i, end - i));
      i = end;
    } else if (const char mark = text[i++];
               std::string_view("{}[]();:@!").find(mark) != std::string_view::npos) {
      words.emplace_back(1, mark);
    }
  }
  return words;
}

Name name_of(const std::string& word) {
  Name name{{""}};
  for (const char c : word) {
    c == '.' ? name.parts.push_back("") : name.parts.back().push_back(c);
  }
  return name;
}

/// A device function's parameters, result and return address are registers, so it cannot recurse.
class Parser {
 public:
  explicit Parser(std::string_view ptx) : words_(words_of(ptx)) {}

  Program parse() && {
    while (next_ < words_.size()) {
      const std::string& word = words_[next_++];
      if (word == ".entry" || word == ".func") {
        function(word == ".entry");
      } else if (word == ".shared") {
        shared(until(";"));
      } else if (word == ".global") {
        until(";");  // Constants that nothing reads.
      }
    }
    for (const auto& [instruction, label] : jumps_) {
      program_.code[instruction].offset = labels_.at(label);
    }
    return std::move(program_);
  }

 private:
  /// Takes the words up to the first of some marks, and that one.
  Words until(std::string_view marks) {
    Words taken;
    while (marks.find(words_.at(next_)) == std::string_view::npos) {
      taken.push_back(words_[next_++]);
    }
    ++next_;
    return taken;
  }

  static int number_after(const Words& words, const char* word) {
    const auto found = std::ranges::find(words, word);
    return found != words.end() ? std::stoi(found[1])
                                : throw std::runtime_error(std::string("expected ") + word);
  }

  void shared(const Words& words) {
    const std::size_t alignment = number_after(words, ".align");
    const std::size_t start = (program_.shared_bytes + alignment - 1) / alignment * alignment;
    const auto bracket = std::ranges::find(words, "[");
    symbols_[bracket[-1]] = start;
    program_.shared_bytes = start + (bracket != words.end() ? number_after(words, "[") : alignment);
  }

  void function(bool is_entry) {
    const Words head = until("{;");
    if (words_[next_ - 1] == ";") {
      return;
    }
    scope_ = head.front() == "(" ? std::ranges::find(head, ")")[1] : head.front();
    labels_[scope_] = static_cast<int>(program_.code.size());
    if (is_entry) {
      program_.name = scope_;
      program_.entry = labels_[scope_];
      program_.parameter_bytes = number_after(head, "[");
      program_.most_threads = number_after(head, ".maxntid");
      symbols_[scope_ + "_param_0"] = 0;
    }
    for (int depth = 1; depth > 0;) {
      const std::string& word = words_.at(next_);
      if (word == "{" || word == "}") {
        depth += word == "{" ? 1 : -1;
        ++next_;
      } else if (words_.at(next_ + 1) == ":") {
        labels_[scope_ + word] = static_cast<int>(program_.code.size());
        next_ += 2;
      } else if (word == ".shared") {
        shared(until(";"));
      } else if (word == ".reg" || word == ".param" || word == ".pragma") {
        until(";");
      } else {
        statement(until(";"));
      }
    }
  }

  int register_of(const std::string& scope, const std::string& name) {
    const auto [found, added] = registers_.try_emplace(scope + " " + name, program_.registers);
    program_.registers += added ? 1 : 0;
    return found->second;
  }

  int constant(std::uint64_t value) {
    const auto [found, added] = constants_.try_emplace(value, -1 - static_cast<int>(constants_.size()));
    if (added) {
      program_.constants.emplace_back().fill(value);
    }
    return found->second;
  }

  int operand(const std::string& word) {
    if (word == "%tid.x" || word == "%ctaid.x") {
      return word == "%tid.x" ? Program::thread_index : Program::block_index;
    }
    if (symbols_.contains(word)) {
      return constant(symbols_[word]);
    }
    if (word.starts_with("0f") || word.starts_with("0d")) {
      return constant(std::stoull(word.substr(2), nullptr, 16));
    }
    if (std::isdigit(word[0]) != 0 || word[0] == '-') {
      return constant(std::stoull(word, nullptr, 0));
    }
    if (word.find('.') != std::string::npos || word.starts_with("$") ||
        (word.starts_with("_Z") && !word.starts_with(scope_))) {
      throw std::runtime_error("the mock driver does not know the operand " + word);
    }
    return register_of(scope_, word);
  }

  void move(int to, int from) {
    program_.code.push_back({.operands = {to, from}, .function = arithmetic({{"mov"}}), .text = "mov"});
  }

  /// call (result), function, (arguments...)
  void call(const Words& words) {
    const std::string& callee = words[4];
    for (std::size_t i = 6; words[i] != ")"; ++i) {
      move(register_of(callee, callee + "_param_" + std::to_string(i - 6)), operand(words[i]));
    }
    jumps_[program_.code.size()] = callee;
    program_.code.push_back(
        {.kind = Kind::call, .operands = {register_of(callee, "return")}, .text = "call"});
    move(operand(words[2]), register_of(callee, "func_retval0"));
  }

  void access(Instruction& made, const Name& name, const Words& words) {
    const auto open = std::ranges::find(words, "[");
    made.kind = name.has("ld") ? Kind::load : Kind::store;
    made.space = name.has("shared")  ? Instruction::Space::shared
                 : name.has("param") ? Instruction::Space::parameter
                                     : Instruction::Space::global;
    made.bytes = Name::bits(name.parts.back()) / 8;
    made.is_signed = name.parts.back()[0] == 's';
    made.offset = open[2] == "]" ? 0 : std::stoll(open[2]);
    made.operands = {operand(open[1])};
    for (const std::string& word : made.kind == Kind::load
                                       ? Words(words.begin() + 1, open)
                                       : Words(std::ranges::find(words, "]") + 1, words.end())) {
      if (word != "{" && word != "}") {
        made.operands.push_back(operand(word));
      }
    }
    if (name.has("param") && !symbols_.contains(open[1]) && open[1][0] != '%') {
      if (made.kind == Kind::load) {
        std::swap(made.operands[0], made.operands[1]);
      }
      made.kind = Kind::compute;
      made.function = arithmetic({{"mov"}});
    }
  }

  void statement(Words words) {
    Instruction made;
    for (const std::string& word : words) {
      made.text += word + " ";
    }
    if (words[0] == "@") {
      made.negated = words[1] == "!";
      made.guard = operand(words[made.negated ? 2 : 1]);
      words.erase(words.begin(), words.begin() + (made.negated ? 3 : 2));
    }
    const Name name = name_of(words[0]);
    const std::string& verb = name.parts[0];
    if (verb == "bfi") {  // Its position and its length become one operand.
      words[4] = std::to_string(std::stoi(words[4]) | std::stoi(words.at(5)) << 8);
      words.pop_back();
    }
    if (verb == "call" && made.guard < 0) {
      return call(words);
    }
    if ((verb == "ld" || verb == "st") && !name.has("local") && !name.has("const")) {
      access(made, name, words);
    } else if (verb == "bra") {
      made.kind = Kind::branch;
      jumps_[program_.code.size()] = scope_ + words[1];
    } else if (verb == "ret") {
      made.kind = scope_ == program_.name ? Kind::exit : Kind::leave;
      made.operands = {register_of(scope_, "return")};
    } else {
      for (const std::string& word : std::span(words).subspan(1)) {
        if (word != "{" && word != "}") {
          made.operands.push_back(operand(word));
        }
      }
      classify(made, name, words);
    }
    program_.code.push_back(std::move(made));
  }

  static void classify(Instruction& made, const Name& name, const Words& words) {
    static const std::map<std::string, Kind> together{{"shfl.sync.bfly.b32", Kind::shuffle},
                                                      {"vote.sync.ballot.b32", Kind::ballot},
                                                      {"bar.warp.sync", Kind::sync_warp},
                                                      {"bar.sync", Kind::sync_block}};
    if (together.contains(words[0])) {
      made.kind = together.at(words[0]);
    } else if (name.has("mov") && made.operands.size() > 2) {
      made.kind = words[1] == "{" ? Kind::unpack : Kind::pack;
      made.bytes = Name::bits(name.parts.back()) / 8 / static_cast<int>(made.operands.size() - 1);
    } else if (made.function = arithmetic(name); made.function == nullptr) {
      throw std::runtime_error("the mock driver does not know the instruction " + made.text);
    }
  }

  Words words_;
  std::size_t next_ = 0;
  Program program_;
  std::string scope_;
  std::map<std::string, int> registers_;
  std::map<std::uint64_t, int> constants_;
  std::map<std::string, std::uint64_t> symbols_;  ///< Offsets in shared memory, and the kernel's parameter.
  std::map<std::string, int> labels_;
  std::map<std::size_t, std::string> jumps_;
};

}  // namespace

bool Name::has(std::string_view part) const { return std::ranges::find(parts, part) != parts.end(); }

int Name::bits(const std::string& type) { return std::stoi(type.substr(1)); }

Program parse(std::string_view ptx) { return Parser(ptx).parse(); }

}  // namespace thalweg::mock_driver
