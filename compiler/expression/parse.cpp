#include <algorithm>
#include <charconv>

#include <fmt/format.h>
#include <jit/error.hpp>

#include "compiler/expression/expression.hpp"

namespace jit {
namespace {

constexpr std::string_view kSpaces = " \t\r\n";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

Words function_names() {
  Words names;
  for (const Function& function : kFunctions) {
    if (function.symbol.empty()) names.push_back(function.name);
  }
  return names;
}

// By precedence climbing. Each function appends the nodes of what it reads, and returns the place of their
// root.
class Parser {
 public:
  Parser(std::string_view text, const Words& names) : text_(text), names_(names) { advance(0); }

  Expression parse() && {
    operation(kComparison);
    if (at_ < text_.size()) expected("an operator or the end");
    if (floors_) result_.divide_exactly();
    return std::move(result_);
  }

 private:
  [[noreturn]] static void fail(size_t at, std::string_view cause) {
    throw InputError(fmt::format("at column {}, {}", at + 1, cause));
  }

  [[noreturn]] void expected(std::string_view what) const {
    if (at_ == text_.size()) fail(at_, fmt::format("expected {}, but the text ends", what));
    if (rest().starts_with('^') || text_.substr(std::max<size_t>(at_, 1) - 1).starts_with("**"))
      fail(at_, "there are no powers: write v * v, sqrt(v) or exp(p * log(v))");
    const bool printable = next() > ' ' && next() <= '~';
    fail(at_,
         fmt::format("expected {}, but found {}", what,
                     printable ? fmt::format("'{}'", next()) : "a character that is not printable ASCII"));
  }

  std::string_view rest() const { return text_.substr(at_); }
  char next() const { return at_ < text_.size() ? text_[at_] : '\0'; }
  void advance(size_t count) { at_ = std::min(text_.find_first_not_of(kSpaces, at_ + count), text_.size()); }

  bool take(char symbol) {
    if (next() != symbol) return false;
    advance(1);
    return true;
  }

  const Function* next_operator(int arity) const {
    const auto* found = std::ranges::find_if(kFunctions, [&](const Function& function) {
      return function.arity == arity && !function.symbol.empty() && rest().starts_with(function.symbol);
    });
    return found == std::end(kFunctions) ? nullptr : found;
  }

  size_t append(auto node) {
    result_.nodes.emplace_back(std::move(node));
    return result_.nodes.size() - 1;
  }

  size_t call(size_t at, const Function& function, std::vector<size_t> arguments) {
    if (++operations_ > Expression::kMostOperations)
      fail(at, fmt::format("an expression has at most {} operations", Expression::kMostOperations));
    return append(Expression::Call{&function, std::move(arguments)});
  }

  // Of operators that bind at least as tightly as `least`.
  size_t operation(int least) {
    size_t left = operand();
    bool compared = false;
    for (const Function* op = next_operator(2); op != nullptr && op->precedence >= least;
         op = next_operator(2)) {
      const size_t at = at_;
      // Python and C read a < b < c differently.
      if (compared) fail(at, "comparisons do not chain: write (a < b) * (b < c)");
      compared = op->precedence == kComparison;
      advance(op->symbol.size());
      left = call(at, *op, {left, operation(op->precedence + 1)});
    }
    return left;
  }

  size_t nested(int least) {
    if (++depth_ > Expression::kMostDepth)
      fail(at_, fmt::format("an expression nests at most {} deep", Expression::kMostDepth));
    const size_t root = operation(least);
    --depth_;
    return root;
  }

  size_t operand() {
    if (const Function* op = next_operator(1)) {
      const size_t at = at_;
      advance(op->symbol.size());
      return call(at, *op, {nested(kPrefix)});
    }
    if (is_digit(next()) || next() == '.') return number();
    if (is_letter(next())) return named();
    if (!take('(')) expected("a number, a name or '('");
    const size_t root = nested(kComparison);
    if (!take(')')) expected("an operator or ')'");
    return root;
  }

  size_t number() {
    float value = 0;
    const char* first = text_.data() + at_;
    const auto [end, error] = std::from_chars(first, text_.data() + text_.size(), value);
    if (error == std::errc::result_out_of_range) fail(at_, "the number is outside the range of float32");
    if (error != std::errc()) expected("a number");
    advance(end - first);
    return append(value);
  }

  size_t named() {
    const size_t at = at_;
    size_t end = at;
    while (end < text_.size() && (is_letter(text_[end]) || is_digit(text_[end]))) ++end;
    const std::string_view name = text_.substr(at, end - at);
    advance(name.size());
    if (take('(')) return arguments_of(at, name);
    const size_t slot = std::ranges::find(names_, name) - names_.begin();
    if (slot < names_.size()) return append(Expression::Variable{slot});
    if (std::ranges::count(function_names(), name) != 0)
      fail(at, fmt::format("{0} is a function: write {0}(...)", name));
    fail(at,
         fmt::format(R"("{:.64}" is not known, nor among the "inputs"; {})", name, suggest(name, names_)));
  }

  size_t arguments_of(size_t at, std::string_view name) {
    const auto* function = std::ranges::find(kFunctions, name, &Function::name);
    if (function == std::end(kFunctions) || !function->symbol.empty())
      fail(at, fmt::format(R"(there is no function "{:.64}"; {})", name, suggest(name, function_names())));
    std::vector<size_t> arguments;
    while (arguments.empty() ? next() != ')' : take(',')) arguments.push_back(nested(kComparison));
    if (!take(')')) expected("an operator, ',' or ')'");
    if (std::ssize(arguments) != function->arity) {
      fail(at, fmt::format("{} takes {} argument{}, not {}", name, function->arity,
                           function->arity == 1 ? "" : "s", arguments.size()));
    }
    floors_ |= name == "floor";
    return call(at, *function, std::move(arguments));
  }

  std::string_view text_;
  const Words& names_;
  size_t at_ = 0, depth_ = 0, operations_ = 0;
  bool floors_ = false;
  Expression result_;
};

void check_length(std::string_view text, std::string_view which) {
  if (text.size() > Expression::kMostCharacters)
    throw InputError(
        fmt::format("an expression has at most {} characters{}", Expression::kMostCharacters, which));
}

}  // namespace

Expression Expression::parse(std::string_view text, const Words& names) {
  check_length(text, "");
  Expression expression = Parser(text, names).parse();
  check_length(expression.text(names),
               ", also with spaces round its operators");  // Or it would not parse back.
  return expression;
}

}  // namespace jit
