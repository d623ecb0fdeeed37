// The grammar of signatures. What a well-formed one must also satisfy is in resolve.cpp.
#include <algorithm>
#include <bit>
#include <cctype>

#include "kernels/signature/resolve.h"
#include "kernels/signature/scanner.h"
#include "kernels/signature/signature.h"

namespace opbridge {
namespace {

constexpr std::int64_t kMaxAlignment = 4096;

std::string collapse_spaces(std::string_view text) {
  std::istringstream words{std::string(text)};
  std::string line;
  for (std::string word; words >> word;) line += (line.empty() ? "" : " ") + word;
  return line;
}

class Parser {
 public:
  explicit Parser(Signature& signature) : signature_(signature), in_(signature) {}

  void parse() {
    in_.expect("(");
    list(")", [&] { parameter(/*is_output=*/false); });
    signature_.input_count = signature_.parameters.size();
    in_.expect("->");
    in_.expect("(");
    list(")", [&] { parameter(/*is_output=*/true); });
    while (!in_.at_end()) {
      if (in_.accept("@")) {
        decorator();
      } else if (signature_.symbol.empty() && in_.accept("=")) {
        call_clause();
      } else {
        in_.fail(in_.position(), "expected a decorator such as @rowwise, or the end");
      }
    }
    if (signature_.symbol.empty()) signature_.symbol = signature_.name;
    if (has_call_arguments_) return;
    for (std::size_t index = 0; index < signature_.parameters.size(); ++index) {
      signature_.call.push_back({CallArgument::Source::kParameter, index, {}});
    }
  }

 private:
  template <class Item>
  void list(std::string_view closer, const Item& item) {
    while (!in_.accept(closer)) {
      item();
      if (in_.accept(closer)) return;
      if (!in_.accept(",")) in_.fail(in_.position(), "expected ',' or '", closer, "'");
    }
  }

  void limit(std::size_t count, std::size_t most, const char* what) {
    if (count >= most) in_.fail(in_.position(), "there are more than ", most, " ", what);
  }

  std::size_t intern(std::vector<std::string>& names, std::string_view name, std::size_t most) {
    const auto found = std::find(names.begin(), names.end(), name);
    if (found != names.end()) return static_cast<std::size_t>(found - names.begin());
    limit(names.size(), most, "variables of this kind");
    names.emplace_back(name);
    return names.size() - 1;
  }

  void parameter(bool is_output) {
    limit(signature_.parameters.size(), kMaxParameters, "parameters and outputs");
    Parameter parameter;
    parameter.position = in_.position();
    parameter.name = in_.name(is_output ? "an output's name" : "a parameter's name");
    if (signature_.find(parameter.name)) {
      in_.fail(parameter.position, "'", parameter.name, "' is used twice");
    }
    in_.expect(":");
    const std::string_view type = in_.peek_name();
    if (type == "int" || type == "float" || (type == "bool" && !brackets_follow())) {
      if (brackets_follow()) {
        in_.fail(in_.position(), "a tensor needs a sized dtype, such as ", type, "32");
      }
      if (is_output) in_.fail(in_.position(), "outputs are tensors; a 0-dim one is like int64[]");
      scalar(parameter);
    } else {
      qualifiers(parameter, is_output);
      dtype(parameter);
      shape(parameter);
    }
    signature_.parameters.push_back(std::move(parameter));
  }

  bool brackets_follow() {
    Scanner ahead = in_;
    ahead.name("a type");
    return ahead.accept("[");
  }

  void scalar(Parameter& parameter) {
    using enum Parameter::Kind;
    const std::string_view type = in_.name("a type");
    parameter.kind = type == "int" ? kInt : type == "float" ? kFloat : kBool;
    if (parameter.kind == kInt) {
      parameter.variable = intern(signature_.variables, parameter.name, kMaxExtentVariables);
    }
    if (!in_.accept("=")) return;
    const std::size_t position = in_.position();
    std::optional<Literal> value = in_.literal();
    if (value && parameter.kind == kFloat && std::holds_alternative<std::int64_t>(*value)) {
      value = static_cast<double>(std::get<std::int64_t>(*value));
    }
    if (!value || kind_of(*value) != parameter.kind) {
      in_.fail(position, "expected a default of type ", type);
    }
    parameter.default_value = value;
  }

  void qualifiers(Parameter& parameter, bool is_output) {
    for (;;) {
      const std::string_view word = in_.peek_name();
      bool* flag = word == "mut"      ? &parameter.mut
                   : word == "saved"  ? &parameter.saved
                   : word == "nograd" ? &parameter.nograd
                   : word == "zeros"  ? &parameter.zeros
                                      : nullptr;
      if (flag == nullptr) return;
      if (word != "nograd" && is_output == (word == "mut")) {
        in_.fail(in_.position(), "only ", is_output ? "a parameter" : "an output", " can be ",
                 word);
      }
      *flag = true;
      in_.name("a qualifier");
    }
  }

  void dtype(Parameter& parameter) {
    const std::size_t position = in_.position();
    const std::string_view word = in_.name("a type, such as T[...], float32[N] or int");
    parameter.dtype = dtype_named(word);
    if (parameter.dtype) return;
    if (std::isupper(static_cast<unsigned char>(word[0])) == 0) {
      in_.fail(position, "'", word, "' is not a dtype. Use PyTorch's name, such as float32, or a ",
               "variable that starts with a capital");
    }
    parameter.variable = intern(signature_.dtype_variables, word, kMaxDTypeVariables);
  }

  void shape(Parameter& parameter) {
    in_.expect("[");
    list("]", [&] {
      const std::size_t position = in_.position();
      if (in_.accept("...")) {
        if (parameter.leading || !parameter.extents.empty()) {
          in_.fail(position, "'...' can only be the first axis");
        }
        parameter.leading = true;
        return;
      }
      limit(parameter.extents.size(), kMaxAxes, "axes");
      Extent& extent = parameter.extents.emplace_back();
      extent_terms_ = 0;
      sum(extent);
      extent.text = in_.text_since(position);
      extent.position = position;
    });
    parameter.optional = in_.accept("?");
  }

  static std::size_t add(Extent& extent, Extent::Term term) {
    extent.terms.push_back(term);
    return extent.terms.size() - 1;
  }

  std::size_t sum(Extent& extent) {
    std::size_t left = product(extent);
    for (;;) {
      const bool plus = in_.accept("+");
      if (!plus && !in_.accept("-")) return left;
      left =
          add(extent, {plus ? Extent::Op::kAdd : Extent::Op::kSubtract, 0, left, product(extent)});
    }
  }

  std::size_t product(Extent& extent) {
    std::size_t left = factor(extent);
    for (;;) {
      Extent::Op op = Extent::Op::kMultiply;
      if (in_.accept("//") || in_.accept("/")) {
        op = Extent::Op::kDivide;
      } else if (in_.accept("%")) {
        op = Extent::Op::kModulo;
      } else if (!in_.accept("*")) {
        return left;
      }
      left = add(extent, {op, 0, left, factor(extent)});
    }
  }

  std::size_t factor(Extent& extent) {
    limit(extent_terms_++, kMaxExtentTerms, "terms and parentheses in one extent");
    if (in_.accept("(")) {
      const std::size_t inner = sum(extent);
      in_.expect(")");
      return inner;
    }
    const std::size_t position = in_.position();
    if (const std::optional<Literal> literal = in_.literal()) {
      const auto* number = std::get_if<std::int64_t>(&*literal);
      if (number == nullptr || *number < 0)
        in_.fail(position, "expected a whole number, 0 or more");
      return add(extent, {Extent::Op::kNumber, *number});
    }
    const std::string_view name = in_.name("an extent: a number, a variable or '...'");
    const std::size_t variable = intern(signature_.variables, name, kMaxExtentVariables);
    return add(extent, {Extent::Op::kVariable, static_cast<std::int64_t>(variable)});
  }

  void call_clause() {
    signature_.symbol = in_.name("the kernel's name");
    has_call_arguments_ = in_.accept("(");
    if (has_call_arguments_) list(")", [&] { signature_.call.push_back(call_argument()); });
  }

  CallArgument call_argument() {
    using enum CallArgument::Source;
    limit(signature_.call.size(), kMaxParameters, "arguments in the call clause");
    if (const std::optional<Literal> literal = in_.literal()) return {kLiteral, 0, *literal};
    const std::size_t position = in_.position();
    const std::string_view name =
        in_.name("a parameter, an output, an extent variable or a literal");
    if (const auto index = signature_.find(name)) return {kParameter, *index, {}};
    const auto& variables = signature_.variables;
    const auto found = std::find(variables.begin(), variables.end(), name);
    if (found == variables.end()) in_.fail(position, "'", name, "' is not in the signature");
    return {kVariable, static_cast<std::size_t>(found - variables.begin()), {}};
  }

  void decorator() {
    const std::size_t position = in_.position();
    const std::string_view name = in_.name("a decorator's name");
    if (name != "strided" && std::find(seen_.begin(), seen_.end(), name) != seen_.end()) {
      in_.fail(position, "@", name, " is given twice");
    }
    seen_.push_back(name);
    if (name == "rowwise") {
      signature_.rowwise = true;
    } else if (name == "broadcast") {
      signature_.broadcast = true;
    } else if (name == "strided") {
      in_.expect("(");
      list(")", [&] { strided_argument(); });
    } else if (name == "align") {
      align_argument();
    } else if (name == "autocast") {
      autocast_argument();
    } else {
      in_.fail(position, "expected rowwise, broadcast, strided, align or autocast");
    }
  }

  void strided_argument() {
    const std::size_t position = in_.position();
    const auto index = signature_.find(in_.name("a tensor's name"));
    if (!index || !signature_.parameters[*index].is_tensor()) {
      in_.fail(position, "expected the name of one of the signature's tensors");
    }
    signature_.parameters[*index].strided = true;
  }

  void align_argument() {
    in_.expect("(");
    const std::size_t position = in_.position();
    const std::optional<Literal> literal = in_.literal();
    const auto* bytes = literal ? std::get_if<std::int64_t>(&*literal) : nullptr;
    if (bytes == nullptr || *bytes > kMaxAlignment || *bytes < 1 ||
        !std::has_single_bit(static_cast<std::uint64_t>(*bytes))) {
      in_.fail(position, "expected a power of two, up to ", kMaxAlignment);
    }
    signature_.alignment = static_cast<std::size_t>(*bytes);
    in_.expect(")");
  }

  void autocast_argument() {
    in_.expect("(");
    const std::size_t position = in_.position();
    const std::string_view policy = in_.name("lower or float32");
    if (policy != "lower" && policy != "float32") in_.fail(position, "expected lower or float32");
    signature_.autocast = policy == "lower" ? Autocast::kLower : Autocast::kFloat32;
    in_.expect(")");
  }

  Signature& signature_;
  Scanner in_;
  std::vector<std::string_view> seen_;
  std::size_t extent_terms_ = 0;
  bool has_call_arguments_ = false;
};

}  // namespace

std::optional<std::size_t> Signature::find(std::string_view parameter_name) const {
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (parameters[index].name == parameter_name) return index;
  }
  return std::nullopt;
}

Signature parse_signature(std::string_view default_name, std::string_view text) {
  if (text.size() > kMaxSignatureBytes) {
    refuse(default_name, ": the signature is longer than ", kMaxSignatureBytes, " bytes.");
  }
  Signature signature;
  signature.text = collapse_spaces(text);
  const std::string_view written_name = Scanner(signature).peek_name();
  signature.name = written_name.empty() ? default_name : written_name;
  signature.text = collapse_spaces(std::string_view(signature.text).substr(written_name.size()));
  if (!is_identifier(signature.name)) {
    refuse("'", signature.name, "' cannot name an op. Use ASCII letters, digits and underscores.");
  }
  Parser(signature).parse();
  resolve(signature);
  return signature;
}

}  // namespace opbridge
