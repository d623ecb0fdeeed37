#include "kernels/signature/mangle.h"

#include <algorithm>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

std::vector<const Parameter*> named_tensors(const Signature& signature) {
  std::vector<const Parameter*> tensors;
  for (const CallArgument& argument : signature.call) {
    if (argument.source != CallArgument::Source::kParameter) continue;
    const Parameter& parameter = signature.parameters[argument.index];
    if (parameter.is_tensor() && !parameter.optional) tensors.push_back(&parameter);
  }
  return tensors;
}

}  // namespace

std::string bare_name(const Signature& signature, bool cuda) {
  return (cuda && !signature.devices ? "cuda_" : "") + signature.symbol;
}

std::string mangle(const Signature& signature, bool cuda, const DTypeChoice& dtypes,
                   std::size_t leading_rank) {
  std::string symbol = bare_name(signature, cuda);
  for (const Parameter* tensor : named_tensors(signature)) {
    symbol += concat(name_of(dtype_of(*tensor, dtypes)), "_", tensor->rank(leading_rank));
  }
  return symbol;
}

std::optional<std::vector<MangledTensor>> demangle(const Signature& signature, bool cuda,
                                                   std::string_view symbol) {
  const std::string prefix = bare_name(signature, cuda);
  if (!symbol.starts_with(prefix)) return std::nullopt;
  symbol.remove_prefix(prefix.size());
  std::vector<MangledTensor> found;
  if (symbol.empty()) return found;
  for (const Parameter* tensor : named_tensors(signature)) {
    const auto* dtype = std::find_if(kDTypes.begin(), kDTypes.end(), [&](const DTypeInfo& info) {
      return symbol.starts_with(concat(info.name, "_"));
    });
    if (dtype == kDTypes.end()) return std::nullopt;
    symbol.remove_prefix(dtype->name.size() + 1);
    const std::string_view rank = symbol.substr(0, symbol.find_first_not_of("0123456789"));
    if (rank.empty()) return std::nullopt;
    symbol.remove_prefix(rank.size());
    found.push_back({tensor, static_cast<DType>(dtype - kDTypes.begin()), std::string(rank)});
  }
  return symbol.empty() ? std::optional(found) : std::nullopt;
}

std::string describe(const std::vector<MangledTensor>& tensors) {
  std::vector<std::string> parts;
  parts.reserve(tensors.size());
  for (const auto& [tensor, dtype, rank] : tensors)
    parts.push_back(concat(tensor->name, ": ", name_of(dtype), " rank ", rank));
  return parts.empty() ? "any" : join(parts);
}

}  // namespace opbridge
