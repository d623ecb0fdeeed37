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
  return (cuda ? "cuda_" : "") + signature.symbol;
}

std::string mangle(const Signature& signature, bool cuda, const DTypeChoice& dtypes,
                   std::size_t leading_rank) {
  std::string symbol = bare_name(signature, cuda);
  for (const Parameter* tensor : named_tensors(signature)) {
    symbol += concat(name_of(dtype_of(*tensor, dtypes)), "_",
                     tensor->extents.size() + (tensor->leading ? leading_rank : 0));
  }
  return symbol;
}

std::string describe_symbol(const Signature& signature, bool cuda, std::string_view symbol) {
  const std::string prefix = bare_name(signature, cuda);
  if (!symbol.starts_with(prefix)) return {};
  symbol.remove_prefix(prefix.size());
  std::vector<std::string> parts;
  for (const Parameter* tensor : named_tensors(signature)) {
    const auto* dtype = std::find_if(kDTypes.begin(), kDTypes.end(), [&](const DTypeInfo& info) {
      return symbol.starts_with(concat(info.name, "_"));
    });
    if (dtype == kDTypes.end()) return {};
    symbol.remove_prefix(dtype->name.size() + 1);
    const std::string_view rank = symbol.substr(0, symbol.find_first_not_of("0123456789"));
    if (rank.empty()) return {};
    symbol.remove_prefix(rank.size());
    parts.push_back(concat(tensor->name, ": ", dtype->name, " rank ", rank));
  }
  return symbol.empty() ? join(parts) : std::string();
}

}  // namespace opbridge
