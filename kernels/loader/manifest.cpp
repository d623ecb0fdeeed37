#include "kernels/loader/manifest.h"

#include <opbridge/abi.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "kernels/base/error.h"
#include "kernels/signature/mangle.h"

namespace opbridge {
namespace {

using Json = nlohmann::json;

constexpr int kMaxNesting = 32;

/// Holds one C++ function's parameters against the signature that it was exported with.
class VariantCheck {
 public:
  explicit VariantCheck(const Signature& signature) : signature_(signature) {}

  std::string symbol(const Json& arguments, bool cuda) {
    if (arguments.size() != signature_.call.size()) {
      refuse(signature_.name, ": the kernel takes ", arguments.size(), " arguments, but the ",
             "signature passes ", signature_.call.size(), " (its parameters, then its outputs).");
    }
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      check(signature_.call[index], arguments.at(index), index);
    }
    for (const Parameter* tensor : optionals_) {
      if ((tensor->dtype || named_dtypes_.contains(tensor->variable)) &&
          (!tensor->leading || named_leading_)) {
        continue;
      }
      refuse(signature_.name,
             ": an optional tensor does not take part in choosing the kernel, so '", tensor->name,
             "' needs a dtype and a rank that are fixed or shared with another.");
    }
    DTypeChoice choice{};
    for (const auto& [variable, dtype] : dtypes_) choice.at(variable) = dtype;
    return mangle(signature_, cuda, choice, leading_rank_.value_or(0));
  }

 private:
  template <class... Parts>
  [[noreturn]] void mismatch(const Parts&... parts) const {
    refuse(signature_.name, ": the kernel's ", subject_, " ", parts...,
           ".\n  signature: ", signature_.text);
  }

  void check(const CallArgument& passed, const Json& argument, std::size_t index) {
    using enum Parameter::Kind;
    const bool is_parameter = passed.source == CallArgument::Source::kParameter;
    const Parameter* parameter = is_parameter ? &signature_.parameters[passed.index] : nullptr;
    subject_ = is_parameter ? concat("argument for '", parameter->name, "'")
                            : concat("argument ", index + 1);
    const Parameter::Kind kind = is_parameter ? parameter->kind : kind_of(passed.literal);
    const auto& actual = argument.at("kind").get_ref<const std::string&>();
    if (kind == kInt && actual != "int") mismatch("must be an int64_t");
    if (kind == kFloat && actual != "float") mismatch("must be a double or a float");
    if (kind == kBool && actual != "bool") mismatch("must be a bool");
    if (kind == kChoice && actual != "int" && actual != "choice")
      mismatch("must be an int64_t or an enum");
    if (argument.value("optional", false) != (is_parameter && parameter->optional)) {
      mismatch("must be Optional exactly when the signature marks it with '?'");
    }
    if (argument.value("list", false) != (is_parameter && parameter->list)) {
      mismatch("must be a List exactly when the signature says list");
    }
    if (kind != kTensor || parameter == nullptr) return;

    const bool written = signature_.is_written(passed.index);
    if (parameter->is_dynamic()) {
      if (actual != "dyn") mismatch("must be a Dyn");
    } else if (actual != (written ? "out" : "in")) {
      mismatch(written ? "must be an Out" : "must be an In, unless the signature marks it mut");
    }
    if (parameter->strided && !argument.at("strided").get<bool>()) {
      mismatch("must be a StridedIn or StridedOut, since the signature lists it in @strided");
    }
    check_dtype(*parameter, argument.at("dtype"));
    check_rank(*parameter, argument.at("rank").get<std::size_t>());
    if (parameter->optional) optionals_.push_back(parameter);
  }

  void check_dtype(const Parameter& tensor, const Json& type) {
    const std::optional<DType> dtype =
        from_dlpack({type.at(0).get<std::uint8_t>(), type.at(1).get<std::uint8_t>(), 1});
    if (!dtype) mismatch("has an element type that PyTorch lacks");
    const DType wanted =
        tensor.dtype ? *tensor.dtype : dtypes_.try_emplace(tensor.variable, *dtype).first->second;
    if (*dtype != wanted) mismatch("holds ", name_of(*dtype), ", but must hold ", name_of(wanted));
    if (!tensor.dtype && !tensor.optional) named_dtypes_.insert(tensor.variable);
  }

  void check_rank(const Parameter& tensor, std::size_t rank) {
    const std::size_t written = tensor.extents.size();
    if (tensor.leading && !leading_rank_ && rank >= written) leading_rank_ = rank - written;
    const std::size_t wanted = tensor.rank(leading_rank_.value_or(1));
    if (rank != wanted) mismatch("has rank ", rank, ", but must have rank ", wanted);
    named_leading_ |= tensor.leading && !tensor.optional;
  }

  const Signature& signature_;
  std::string subject_;
  std::map<std::size_t, DType> dtypes_;
  std::optional<std::size_t> leading_rank_;
  std::vector<const Parameter*> optionals_;
  std::set<std::size_t> named_dtypes_;
  bool named_leading_ = false;
};

void check_version(const Json& root) {
  const auto major = root.at("abi_major").get<std::int64_t>();
  const auto minor = root.at("abi_minor").get<std::int64_t>();
  if (major == OPBRIDGE_ABI_MAJOR && minor <= OPBRIDGE_ABI_MINOR) return;
  refuse("it was built for kernel ABI ", major, ".", minor, ", but this opbridge has ",
         OPBRIDGE_ABI_MAJOR, ".", OPBRIDGE_ABI_MINOR, ". Upgrade opbridge, or rebuild the module.");
}

Signature signature_of(const Json& op) {
  return parse_signature(op.at("name").get<std::string>(), op.at("signature").get<std::string>());
}

/// Their emulated kernels run on the CPU, and take the place of all that were written for it.
std::set<std::string> emulated_ops(const Json& ops) {
  std::set<std::string> names;
  for (const Json& op : ops) {
    if (!op.contains("variants")) continue;
    for (const Json& variant : op.at("variants")) {
      if (variant.at("device") == "emulated") names.insert(signature_of(op).name);
    }
  }
  return names;
}

Manifest read_ops(const Json& ops) {
  const std::set<std::string> emulated = emulated_ops(ops);
  Manifest manifest;
  std::map<std::string, std::string> texts;
  std::set<std::pair<std::string, int>> builds;
  for (const Json& op : ops.get_ref<const Json::array_t&>()) {
    Signature signature = signature_of(op);
    if (signature.devices) refuse(signature.name, ": @device is for modules without a manifest.");
    for (const Json& variant : op.value("variants", Json::array())) {
      const auto& device = variant.at("device").get_ref<const std::string&>();
      if (device != "cpu" && device != "cuda" && device != "emulated") {
        refuse("its manifest has a device '", device, "'.");
      }
      if (device == "cpu" && emulated.contains(signature.name)) continue;
      const Manifest::Variant& added = manifest.variants.emplace_back(Manifest::Variant{
          VariantCheck(signature).symbol(variant.at("arguments"), device == "cuda"),
          variant.at("entry").get<int>(), variant.at("cpu_level").get<int>()});
      if (!builds.emplace(added.symbol, added.cpu_level).second) {
        refuse(signature.name, ": two kernels are exported as ", added.symbol, ". Remove one.");
      }
    }
    const auto [first, is_new] = texts.try_emplace(signature.name, signature.text);
    if (!is_same_text(first->second, signature.text)) {
      refuse(signature.name, ": it is exported with two signatures. Use one for all variants.\n  ",
             first->second, "\n  ", signature.text);
    }
    if (is_new) manifest.ops.push_back(std::move(signature));
  }
  std::sort(manifest.ops.begin(), manifest.ops.end(),
            [](const Signature& a, const Signature& b) { return a.name < b.name; });
  return manifest;
}

}  // namespace

Manifest parse_manifest(std::string_view text, const std::string& module_name) {
  const auto limit_nesting = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kMaxNesting) refuse("its manifest nests more than ", kMaxNesting, " deep.");
    return true;
  };
  try {
    const Json root = Json::parse(text, limit_nesting);
    check_version(root);
    return read_ops(root.at("ops"));
  } catch (const Json::exception& error) {
    refuse(module_name, ": its manifest is malformed: ", error.what());
  } catch (const Error& error) {
    refuse(module_name, ": ", error.what());
  }
}

}  // namespace opbridge
