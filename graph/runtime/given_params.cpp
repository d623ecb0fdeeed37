#include "graph/runtime/given_params.h"

#include <algorithm>
#include <map>
#include <set>

#include "graph/tvm/tvm_program.h"
#include "kernels/base/text.h"
#include "kernels/foreign/tvm/tvm_abi.h"

namespace opbridge {
namespace {

using Names = std::vector<std::string_view>;

/// The values that stay as they are, because the file does not name them.
class KeptValues {
 public:
  void add(std::string_view name, std::optional<DType> dtype, std::span<const std::int64_t> shape) {
    names.push_back(name);
    dtypes_.insert(dtype);
    counts_.insert(count_of(shape));
  }

  /// TVM repacks weights, so a tensor of another shape may still be meant for one. A tensor that
  /// shares neither its dtype nor its number of elements with any is not.
  [[nodiscard]] bool may_be_meant_by(const StoredTensor& tensor) const {
    return dtypes_.contains(from_tvm(tensor.dtype)) || counts_.contains(count_of(tensor.shape));
  }

  Names names;

 private:
  static std::uint64_t count_of(std::span<const std::int64_t> shape) {
    std::uint64_t count = 1;
    for (const std::int64_t extent : shape) count *= static_cast<std::uint64_t>(extent);
    return count;
  }

  std::set<std::optional<DType>> dtypes_;
  std::set<std::uint64_t> counts_;
};

std::string first_names(const Names& names) {
  constexpr std::size_t kShown = 8;
  std::vector<std::string> shown;
  for (const std::string_view name : std::span(names).first(std::min(names.size(), kShown)))
    shown.push_back(in_quotes(name));
  return join(shown) +
         (names.size() > kShown ? concat(" and ", names.size() - kShown, " more") : "");
}

void check_same_as_built_in(const StoredTensor& given, const StoredTensor& built_in) {
  if (from_tvm(given.dtype) == from_tvm(built_in.dtype) && given.shape == built_in.shape &&
      given.data.read_all() == built_in.data.read_all()) {
    return;
  }
  refuse(given.data.name(), ": tensor ", in_quotes(given.name), " differs from the one that is ",
         "built into ", built_in.data.name(), ", which a params file cannot replace. Build the ",
         "model again with the new value.");
}

[[noreturn]] void refuse_unknown(const Source& file, const Names& unknown, const Names& kept,
                                 const Program& program) {
  const bool from_tvm = program.kind() == TvmProgram::kKind;
  refuse(file.name(), ": ", program.interface().name, " has no weight named ", first_names(unknown),
         kept.empty() ? "" : ", so it would keep its old " + first_names(kept), ". ",
         from_tvm ? "TVM renames weights when it builds a model: save get_params() of that build, "
                    "or rename or remove these tensors."
                  : "Rename or remove these tensors. To change a frozen weight, compile again.");
}

}  // namespace

void check_given_params(std::span<const StoredTensor> given, const Program& program,
                        std::span<const Program::Argument> settable) {
  std::map<std::string_view, const StoredTensor*> unclaimed;
  for (const StoredTensor& tensor : given) unclaimed[tensor.name] = &tensor;
  KeptValues kept;
  for (const Program::Argument& weight : program.interface().weights()) {
    if (!unclaimed.contains(weight.name)) kept.add(weight.name, weight.dtype, weight.shape);
  }
  for (const Program::Argument& argument : settable) unclaimed.erase(argument.name);

  const auto* tvm = dynamic_cast<const TvmProgram*>(&program);
  for (const StoredTensor& constant : tvm != nullptr ? tvm->built_in() : decltype(given)()) {
    if (const auto copy = unclaimed.extract(constant.name)) {
      check_same_as_built_in(*copy.mapped(), constant);
    } else {
      kept.add(constant.name, from_tvm(constant.dtype), constant.shape);
    }
  }

  // Frozen and linked weights have lost their names, so any tensor might be meant for one.
  const bool all_are_suspect = tvm == nullptr || unclaimed.size() == given.size();
  Names unknown;
  for (const auto& [name, tensor] : unclaimed) {
    if (all_are_suspect || kept.may_be_meant_by(*tensor)) unknown.push_back(name);
  }
  if (!unknown.empty()) refuse_unknown(given.front().data, unknown, kept.names, program);
}

}  // namespace opbridge
