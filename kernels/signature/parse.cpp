// The grammar of signatures. What a well-formed one must also satisfy is in resolve.cpp.
#include <algorithm>
#include <bit>

#include "kernels/signature/parse_type.h"
#include "kernels/signature/resolve.h"
#include "kernels/signature/scanner.h"
#include "kernels/signature/signature.h"

namespace opbridge {
namespace {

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
    in_.list(")", [&] { parameter(/*is_output=*/false); });
    signature_.input_count = signature_.parameters.size();
    in_.expect("->");
    in_.expect("(");
    in_.list(")", [&] { parameter(/*is_output=*/true); });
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
    for (std::size_t index = 0; index < signature_.parameters.size(); ++index)
      pass_parameter(index);
  }

 private:
  void parameter(bool is_output) {
    in_.limit(signature_.parameters.size(), kMaxParameters, "parameters and outputs");
    Parameter parameter;
    parameter.position = in_.position();
    parameter.name = in_.name(is_output ? "an output's name" : "a parameter's name");
    if (signature_.find(parameter.name)) {
      in_.fail(parameter.position, "'", parameter.name, "' is used twice");
    }
    in_.expect(":");
    parse_type(in_, signature_, parameter, is_output);
    signature_.parameters.push_back(std::move(parameter));
  }

  void call_clause() {
    signature_.symbol = in_.name("the kernel's name");
    has_call_arguments_ = in_.accept("(");
    if (has_call_arguments_) in_.list(")", [&] { call_argument(); });
  }

  void pass(const CallArgument& argument) {
    in_.limit(signature_.call.size(), kMaxParameters, "arguments in the call clause");
    signature_.call.push_back(argument);
  }

  void pass_parameter(std::size_t index) {
    const std::size_t count = std::max<std::size_t>(signature_.parameters[index].items.size(), 1);
    for (std::size_t item = 0; item < count; ++item)
      pass({CallArgument::Source::kParameter, index, {}, item});
  }

  void call_argument() {
    using enum CallArgument::Source;
    if (const std::optional<Literal> literal = in_.literal()) return pass({kLiteral, 0, *literal});
    const std::size_t position = in_.position();
    const std::string name =
        parse_variable_name(in_, "a parameter, an output, an extent variable or a literal");
    if (const auto index = signature_.find(name)) return pass_parameter(*index);
    const std::optional<std::size_t> variable = signature_.find_variable(name);
    if (!variable) in_.fail(position, "'", name, "' is not in the signature");
    pass({kVariable, *variable, {}});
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
    } else if (name == "nocapture") {
      signature_.no_capture = true;
    } else if (name == "strided") {
      in_.expect("(");
      in_.list(")", [&] { strided_argument(); });
    } else if (name == "align") {
      align_argument();
    } else if (name == "autocast") {
      autocast_argument();
    } else if (name == "device") {
      signature_.devices.emplace();
      in_.expect("(");
      in_.list(")", [&] { device_argument(); });
    } else {
      in_.fail(position,
               "expected rowwise, broadcast, strided, align, autocast, nocapture or device");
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
    if (bytes == nullptr || *bytes > std::int64_t{kMaxAlignment} || *bytes < 1 ||
        !std::has_single_bit(static_cast<std::uint64_t>(*bytes))) {
      in_.fail(position, "expected a power of two, up to ", kMaxAlignment);
    }
    signature_.alignment = static_cast<std::size_t>(*bytes);
    signature_.states_alignment = true;
    in_.expect(")");
  }

  void autocast_argument() {
    in_.expect("(");
    const std::size_t position = in_.position();
    const std::string_view policy = in_.name("lower, float32 or widest");
    if (policy == "lower") {
      signature_.autocast = Autocast::kLower;
    } else if (policy == "float32") {
      signature_.autocast = Autocast::kFloat32;
    } else if (policy == "widest") {
      signature_.autocast = Autocast::kWidest;
    } else {
      in_.fail(position, "expected lower, float32 or widest");
    }
    in_.expect(")");
  }

  void device_argument() {
    const std::size_t position = in_.position();
    const std::string_view device = in_.name("cpu or cuda");
    if (device != "cpu" && device != "cuda") in_.fail(position, "expected cpu or cuda");
    (*signature_.devices)[device == "cuda" ? 1 : 0] = true;
  }

  Signature& signature_;
  Scanner in_;
  std::vector<std::string_view> seen_;
  bool has_call_arguments_ = false;
};

}  // namespace

std::optional<std::size_t> Signature::find(std::string_view parameter_name) const {
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (parameters[index].name == parameter_name) return index;
  }
  return std::nullopt;
}

std::optional<std::size_t> Signature::find_variable(std::string_view variable_name) const {
  const auto found = std::find(variables.begin(), variables.end(), variable_name);
  if (found == variables.end()) return std::nullopt;
  return static_cast<std::size_t>(found - variables.begin());
}

bool is_same_text(std::string a, std::string b) {
  std::erase(a, ' ');
  std::erase(b, ' ');
  return a == b;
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
