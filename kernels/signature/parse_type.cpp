#include "kernels/signature/parse_type.h"

#include <algorithm>
#include <cctype>
#include <tuple>

namespace opbridge {
namespace {

std::int64_t whole_number(Scanner& in, std::int64_t least, std::int64_t most) {
  const std::size_t position = in.position();
  const std::optional<Literal> literal = in.literal();
  const auto* number = literal ? std::get_if<std::int64_t>(&*literal) : nullptr;
  if (number == nullptr || *number < least || *number > most)
    in.fail(position, "expected a whole number from ", least, " to ", most);
  return *number;
}

class TypeParser {
 public:
  TypeParser(Scanner& in, Signature& signature, Parameter& parameter, bool is_output)
      : in_(in), signature_(signature), parameter_(parameter), is_output_(is_output) {}

  void parse() {
    const std::size_t position = in_.position();
    const bool is_scalar = scalar_follows();
    if (is_output_ && (is_scalar || in_.peek_name() == "rng" || Scanner(in_).accept("{"))) {
      in_.fail(position, "outputs are tensors; a 0-dim one is like int64[]");
    }
    if (is_scalar) {
      scalar();
    } else if (in_.accept("{")) {
      enumeration();
    } else if (in_.accept_name("rng")) {
      random();
    } else {
      tensor();
    }
  }

 private:
  std::size_t intern(std::vector<std::string>& names, std::string_view name, std::size_t most) {
    const auto found = std::find(names.begin(), names.end(), name);
    if (found != names.end()) return static_cast<std::size_t>(found - names.begin());
    in_.limit(names.size(), most, "variables of this kind");
    names.emplace_back(name);
    return names.size() - 1;
  }

  bool scalar_follows() {
    Scanner ahead = in_;
    const std::string_view type = ahead.peek_name();
    if (type != "int" && type != "float" && type != "bool") return false;
    ahead.accept_name(type);
    const bool has_shape = ahead.accept("[");
    if (!has_shape && !ahead.accept_name("like")) return true;
    if (type == "bool") return false;
    if (has_shape && !is_output_ && ahead.literal() && ahead.accept("]")) return true;
    in_.fail(in_.position(), "a tensor needs a sized dtype, such as ", type, "32");
  }

  void scalar() {
    using enum Parameter::Kind;
    const std::string_view type = in_.name("a type");
    parameter_.kind = type == "int" ? kInt : type == "float" ? kFloat : kBool;
    if (in_.accept("[")) return numbers(type);
    parameter_.optional = in_.accept("?");
    if (parameter_.is_extent()) {
      parameter_.variable = intern(signature_.variables, parameter_.name, kMaxExtentVariables);
    }
    if (!in_.accept("=") || (parameter_.optional && in_.accept_name("None"))) return;
    parameter_.default_value = default_number(type);
  }

  Literal default_number(std::string_view type) {
    const std::size_t position = in_.position();
    std::optional<Literal> value = in_.literal();
    if (value && parameter_.kind == Parameter::Kind::kFloat &&
        std::holds_alternative<std::int64_t>(*value)) {
      value = static_cast<double>(std::get<std::int64_t>(*value));
    }
    if (!value || kind_of(*value) != parameter_.kind) {
      in_.fail(position, "expected a default of type ", type);
    }
    return *value;
  }

  /// After `int[` or `float[`. One number as the default stands for all the items.
  void numbers(std::string_view type) {
    std::vector<Parameter::Item>& items = parameter_.items;
    items.resize(whole_number(in_, 1, kMaxListLength));
    in_.expect("]");
    for (std::size_t at = 0; parameter_.kind == Parameter::Kind::kInt && at < items.size(); ++at) {
      items[at].variable =
          intern(signature_.variables, concat(parameter_.name, "[", at, "]"), kMaxExtentVariables);
    }
    if (!in_.accept("=")) return;
    const std::size_t position = in_.position();
    std::vector<Literal> values;
    if (const bool is_round = in_.accept("("); is_round || in_.accept("[")) {
      in_.list(is_round ? ")" : "]", [&] { values.push_back(default_number(type)); });
    } else {
      values.assign(items.size(), default_number(type));
    }
    if (values.size() != items.size()) in_.fail(position, "expected ", items.size(), " numbers");
    for (std::size_t at = 0; at < items.size(); ++at) items[at].default_value = values[at];
    parameter_.default_value = values[0];
  }

  void enumeration() {
    parameter_.kind = Parameter::Kind::kChoice;
    std::vector<std::string>& choices = parameter_.choices;
    in_.list("}", [&] {
      const std::size_t position = in_.position();
      const std::string_view choice = in_.name("a choice's name");
      if (std::ranges::count(choices, choice) != 0) in_.fail(position, "this choice is repeated");
      choices.emplace_back(choice);
    });
    if (choices.empty()) in_.fail(parameter_.position, "an enumeration needs a choice");
    if (!in_.accept("=")) return;
    const std::size_t position = in_.position();
    const auto found = std::ranges::find(choices, in_.name("a choice, without quotes"));
    if (found == choices.end()) in_.fail(position, "expected one of ", join(choices));
    parameter_.default_value = static_cast<std::int64_t>(found - choices.begin());
  }

  void random() {
    parameter_.random = signature_.has_random = true;
    parameter_.dtype = DType::kInt64;
    in_.expect("(");
    extent();
    in_.expect(")");
  }

  void tensor() {
    qualifiers();
    const bool has_dtype = in_.peek_name() != "like";
    if (has_dtype) dtype();
    const std::size_t position = in_.position();
    if (in_.accept_name("like")) {
      if (!is_output_) in_.fail(position, "only an output can be like another tensor");
      like(has_dtype);
      return;
    }
    shape();
    if (parameter_.any_shape && is_output_) {
      in_.fail(position, "an output needs a shape. Write 'like x' for that of a parameter");
    }
    if (parameter_.list && (!parameter_.any_shape || parameter_.optional)) {
      in_.fail(position, "a list is written 'list T[*]', and is not optional");
    }
  }

  void qualifiers() {
    for (;;) {
      const std::string_view word = in_.peek_name();
      bool* flag = word == "mut"      ? &parameter_.mut
                   : word == "list"   ? &parameter_.list
                   : word == "saved"  ? &parameter_.saved
                   : word == "nograd" ? &parameter_.nograd
                   : word == "zeros"  ? &parameter_.zeros
                                      : nullptr;
      if (flag == nullptr) break;
      if (word != "nograd" && is_output_ == (word == "mut" || word == "list")) {
        in_.fail(in_.position(), "only ", is_output_ ? "a parameter" : "an output", " can be ",
                 word == "list" ? "a " : "", word);
      }
      *flag = true;
      in_.accept_name(word);
    }
    signature_.has_mut |= parameter_.mut;
  }

  void dtype() {
    const std::size_t position = in_.position();
    const std::string_view word = in_.name("a type, such as T[...], float32[N] or int");
    parameter_.dtype = dtype_named(word);
    if (parameter_.dtype) return;
    if (std::isupper(static_cast<unsigned char>(word[0])) == 0) {
      in_.fail(position, "'", word, "' is not a dtype. Use PyTorch's name, such as float32, or a ",
               "variable that starts with a capital");
    }
    parameter_.variable = intern(signature_.dtype_variables, word, kMaxDTypeVariables);
  }

  void like(bool has_dtype) {
    const std::size_t position = in_.position();
    parameter_.like = signature_.find(in_.name("a tensor parameter's name"));
    const bool is_input = parameter_.like && !signature_.is_output(*parameter_.like);
    const Parameter* model = is_input ? &signature_.parameters[*parameter_.like] : nullptr;
    if (model == nullptr || !model->is_tensor() || model->list) {
      in_.fail(position, "expected the name of a tensor parameter");
    }
    if (!has_dtype)
      std::tie(parameter_.dtype, parameter_.variable) = std::tie(model->dtype, model->variable);
    parameter_.leading = model->leading;
    parameter_.extents = model->extents;
    parameter_.any_shape = model->any_shape;
    parameter_.optional = model->optional;
  }

  void shape() {
    in_.expect("[");
    parameter_.any_shape = in_.accept("*");
    if (parameter_.any_shape) {
      in_.expect("]");
    } else {
      in_.list("]", [&] { axis(); });
    }
    parameter_.optional = in_.accept("?");
  }

  void axis() {
    const std::size_t position = in_.position();
    if (in_.accept("...")) {
      if (parameter_.leading || !parameter_.extents.empty()) {
        in_.fail(position, "'...' can only be the first axis");
      }
      parameter_.leading = true;
      return;
    }
    const bool dynamic = in_.accept_name("dyn");
    Extent& added = extent();
    added.dynamic = dynamic;
    if (!dynamic) return;
    if (!is_output_ || added.terms.size() != 1 || added.terms[0].op != Extent::Op::kVariable) {
      in_.fail(position, "dyn goes before one bare variable, in an output's shape");
    }
    auto& variables = signature_.dynamic_variables;
    if (std::ranges::count(variables, added.variable()) == 0) variables.push_back(added.variable());
  }

  Extent& extent() {
    in_.limit(parameter_.extents.size(), kMaxAxes, "axes");
    Extent& extent = parameter_.extents.emplace_back();
    extent.position = in_.position();
    terms_ = 0;
    sum(extent);
    extent.text = in_.text_since(extent.position);
    return extent;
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
    in_.limit(terms_++, kMaxExtentTerms, "terms and parentheses in one extent");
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
    const std::string name = parse_variable_name(in_, "an extent: a number, a variable or '...'");
    if ((name == "min" || name == "max") && in_.accept("("))
      return extremum(extent, name == "min" ? Extent::Op::kMin : Extent::Op::kMax);
    const std::size_t variable = intern(signature_.variables, name, kMaxExtentVariables);
    return add(extent, {Extent::Op::kVariable, static_cast<std::int64_t>(variable)});
  }

  std::size_t extremum(Extent& extent, Extent::Op op) {
    std::size_t left = sum(extent);
    in_.expect(",");
    in_.list(")", [&] { left = add(extent, {op, 0, left, sum(extent)}); });
    return left;
  }

  Scanner& in_;
  Signature& signature_;
  Parameter& parameter_;
  bool is_output_;
  std::size_t terms_ = 0;
};

}  // namespace

std::string parse_variable_name(Scanner& in, const char* expected) {
  const std::string_view name = in.name(expected);
  if (!in.accept("[")) return std::string(name);
  const std::int64_t item = whole_number(in, 0, kMaxListLength - 1);
  in.expect("]");
  return concat(name, "[", item, "]");
}

void parse_type(Scanner& in, Signature& signature, Parameter& parameter, bool is_output) {
  TypeParser(in, signature, parameter, is_output).parse();
}

}  // namespace opbridge
