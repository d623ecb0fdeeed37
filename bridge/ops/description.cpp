#include "bridge/ops/description.h"

#include <torch/library.h>

#include "bridge/ops/registry.h"

namespace opbridge {
namespace {

using Json = nlohmann::json;

/// An axis is named only if a test may resize it alone: a bare variable that no arithmetic uses.
Json free_axes(const Signature& signature, const Parameter& tensor) {
  std::set<std::string> tied;
  for (const Parameter& input : std::span(signature.parameters).first(signature.input_count)) {
    tied.insert(input.name);
    for (const Extent& extent : input.extents) {
      for (const Extent::Term& term : extent.terms) {
        if (term.op == Extent::Op::kVariable && extent.terms.size() > 1)
          tied.insert(signature.variables[term.value]);
      }
    }
  }
  Json axes = Json::array();
  for (const Extent& extent : tensor.extents) {
    const bool is_free = signature.find_variable(extent.text) && !tied.contains(extent.text) &&
                         !extent.text.ends_with(']');
    axes.push_back(is_free ? Json(extent.text) : Json());
  }
  return axes;
}

Json variants_of(const Definition& definition) {
  Json variants = Json::array();
  for (const auto& [cuda, tensors] : definition.variants.list()) {
    Json dtypes = Json::object();
    for (const MangledTensor& named : tensors) {
      if (!named.tensor->dtype)
        dtypes[definition.signature.dtype_variables[named.tensor->variable]] = name_of(named.dtype);
    }
    const Json variant{{"device", cuda ? "cuda" : "cpu"}, {"dtypes", dtypes}};
    if (std::ranges::count(variants, variant) == 0) variants.push_back(variant);
  }
  return variants;
}

/// Python names no dtypes. A formula is listed only for an op that has no kernel to test.
Json tested_variants(const Definition& definition) {
  const Json compiled = variants_of(definition);
  const bool has_python = definition.python_kernels[0] || definition.python_kernels[1];
  Json variants = Json::array();
  for (const bool cuda : {false, true}) {
    const char* device = cuda ? "cuda" : "cpu";
    if (definition.python_kernels[cuda] || (compiled.empty() && !has_python)) {
      variants.push_back({{"device", device}, {"dtypes", Json::object()}});
      continue;
    }
    for (const Json& variant : compiled) {
      if (variant["device"] == device) variants.push_back(variant);
    }
  }
  return variants;
}

/// For opbridge.testing, about the op as its callers see it.
Json describe_for_tests(const Definition& definition) {
  const Signature& signature = definition.signature;
  const bool has_backward = definition.backward != nullptr;
  Json op{{"rowwise", signature.rowwise},
          {"variants", tested_variants(definition)},
          {"inputs", Json::array()},
          {"outputs", Json::array()}};
  for (std::size_t index = 0; index < signature.parameters.size(); ++index) {
    const Parameter& parameter = signature.parameters[index];
    if (parameter.saved || parameter.random) continue;
    const bool is_output = signature.is_output(index);
    const bool has_variable = parameter.is_tensor() && !parameter.dtype;
    const bool has_gradient = has_backward && !parameter.nograd && !parameter.mut &&
                              (is_output ? definition.wiring.takes_gradient_of(index)
                                         : definition.wiring.results[index].has_value());
    op[is_output ? "outputs" : "inputs"].push_back(
        {{"name", parameter.name},
         {"dtype_variable",
          has_variable ? Json(signature.dtype_variables[parameter.variable]) : Json()},
         {"leading", parameter.leading},
         {"any_shape", parameter.any_shape},
         {"axes", free_axes(signature, parameter)},
         {"mut", parameter.mut},
         {"nograd", parameter.nograd},
         {"has_gradient", has_gradient}});
  }
  return op;
}

/// For the Python functions that stand behind an op: all its inputs, and then all its outputs.
Json describe_parameters(const Signature& signature) {
  Json all = Json::array();
  for (const Parameter& parameter : signature.parameters) {
    Json dynamic = Json::array();
    for (const Extent& extent : parameter.extents)
      dynamic.push_back(extent.dynamic ? extent.text : "");
    all.push_back({{"name", parameter.name},
                   {"is_output", signature.is_output(all.size())},
                   {"is_tensor", parameter.is_tensor()},
                   {"is_list", parameter.list},
                   {"length", parameter.items.size()},
                   {"choices", parameter.choices},
                   {"dtype", parameter.dtype ? Json(name_of(*parameter.dtype)) : Json()},
                   {"dynamic", dynamic},
                   {"broadcasts", signature.broadcast && parameter.leading},
                   {"is_random", parameter.random},
                   {"mut", parameter.mut},
                   {"nograd", parameter.nograd},
                   {"saved", parameter.saved},
                   {"zeros", parameter.zeros}});
  }
  return all;
}

/// Whatever the dtypes are.
bool needs_python(const Definition& definition, bool cuda) {
  return definition.python_kernels[cuda] || !definition.module;
}

const Definition& described(const std::string& op) {
  const Definition* definition = find_definition(op);
  if (definition == nullptr) refuse(op, ": no module that opbridge loaded has this op.");
  return *definition;
}

TORCH_LIBRARY_FRAGMENT(opbridge, library) {
  library.def("_describe(str op) -> str",
              [](const std::string& op) { return describe_for_tests(described(op)).dump(); });
  library.def("_parse(str name, str signature) -> str",
              [](const std::string& name, const std::string& text) {
                const Signature signature = parse_signature(name, text);
                return Json{signature.name, describe_parameters(signature)}.dump();
              });
}

}  // namespace

Json describe_kernels(const Definition& definition) {
  return {variants_of(definition), definition.python_kernels[0] != nullptr,
          definition.python_kernels[1] != nullptr};
}

// A tensor with `...` is given as its count of other axes. `present_with` has, for each output that
// is optional, the position of the input that decides.
Json describe_for_hooks(const Definition& definition, const Declaration& declaration) {
  const Signature& signature = definition.signature;
  Json op{{"name", declaration.schema.name()},
          {"public", definition.name},
          {"definition",
           {{"identity", reinterpret_cast<std::uintptr_t>(&definition)},
            {"signature", signature.text},
            {"in_python", {needs_python(definition, false), needs_python(definition, true)}}}},
          {"sized_twin", declaration.sized_twin},
          {"filled_twin", declaration.filled_twin},
          {"dynamic_count", signature.dynamic_variables.size()},
          {"broadcast", signature.broadcast},
          {"splits_rows", definition.splits_rows},
          {"inputs", Json::array()},
          {"outputs", Json::array()},
          {"present_with", Json::array()}};
  for (std::size_t index = 0; index < signature.parameters.size(); ++index) {
    const Parameter& parameter = signature.parameters[index];
    if (parameter.saved && !declaration.returns_saved) continue;
    if (signature.is_output(index))
      op["present_with"].push_back(parameter.optional ? Json(parameter.present_with) : nullptr);
    op[signature.is_output(index) ? "outputs" : "inputs"].push_back(
        parameter.leading ? Json(parameter.extents.size()) : nullptr);
  }
  return op;
}

}  // namespace opbridge
