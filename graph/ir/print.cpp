#include "graph/ir/print.h"

#include <array>
#include <charconv>
#include <iomanip>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

struct AttributePrinter {
  std::ostream& out;

  void operator()(std::monostate /*none*/) const { out << "None"; }
  void operator()(bool flag) const { out << (flag ? "True" : "False"); }
  void operator()(const Size& size) const { out << size; }
  void operator()(const std::string& text) const { out << std::quoted(text); }
  void operator()(const Attribute::Named& named) const { out << named.name; }
  void operator()(const Attribute::List& items) const { out << "[" << join(items) << "]"; }

  void operator()(double real) const {
    std::array<char, 32> digits{};
    std::to_chars(digits.data(), digits.data() + digits.size(), real);
    out << digits.data() << "f";
  }

  void operator()(std::complex<double> number) const {
    out << "complex" << Attribute{Attribute::List{{number.real()}, {number.imag()}}};
  }

  void operator()(const Attribute::Tensor& tensor) const {
    out << (tensor.whole ? "written $" : "$") << tensor.position;
  }
};

std::string names(const std::vector<ValueId>& ids) {
  return ids.empty() ? "()" : "%" + join(ids, ", %");
}

}  // namespace

std::string type_text(const Value& value) {
  return concat(name_of(value.dtype), "[", join(value.shape), "]");
}

std::string summary(const Node& node) {
  if (const auto* fused = std::get_if<Fused>(&node.work)) {
    return concat("fused ", fused->pattern, ": ", join(fused->ops));
  }
  if (const auto* offloaded = std::get_if<Offloaded>(&node.work))
    return "offloaded " + offloaded->name;
  const Call& call = std::get<Call>(node.work);
  if (call.fills_results) return "kernel " + call.op;
  return concat("call ", call.op, ": ", call.match ? "it was not fused" : call.reason);
}

std::ostream& operator<<(std::ostream& out, const Attribute& attribute) {
  std::visit(AttributePrinter{out}, attribute.value);
  return out;
}

std::ostream& operator<<(std::ostream& out, const Value& value) {
  out << name_of(value.dtype) << " shape";
  for (const Size& extent : value.shape) out << " (" << extent << ")";
  out << " strides";
  for (const Size& stride : value.strides) out << " (" << stride << ")";
  return out;
}

std::ostream& operator<<(std::ostream& out, const Graph& graph) {
  std::vector<bool> shown(graph.values.size());
  const auto show = [&](const std::vector<ValueId>& ids) {
    for (const ValueId id : ids) {
      if (shown[id]) continue;
      shown[id] = true;
      const Value& value = graph.values[id];
      out << "    %" << id << ": " << value << (graph.base_of(id).constant ? ", constant" : "");
      if (value.base != id) out << ", view of %" << value.base << " at " << value.offset;
      if (value.home) out << ", in place of %" << *value.home;
      out << "\n";
    }
  };
  for (const Graph::Argument& argument : graph.arguments) {
    out << "argument " << std::quoted(argument.name) << "\n";
    show({argument.value});
  }
  for (const Node& node : graph.nodes) {
    out << names(node.results) << " = " << names(node.operands) << " -> " << summary(node) << "\n";
    if (const auto* call = std::get_if<Call>(&node.work)) {
      for (const auto& [name, value] : call->arguments)
        out << "    " << name << "=" << value << "\n";
    }
    if (const auto* offloaded = std::get_if<Offloaded>(&node.work))
      out << "    " << offloaded->json << "\n";
    if (const auto* fused = std::get_if<Fused>(&node.work)) out << *fused;
    show(node.operands);
    show(node.results);
  }
  out << "return " << names(graph.outputs) << "\n";
  show(graph.outputs);
  return out;
}

}  // namespace opbridge
