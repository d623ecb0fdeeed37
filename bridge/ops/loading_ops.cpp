// The ops through which Python and C++ programs build and load modules.
#include <torch/library.h>

#include "bridge/ops/registry.h"
#include "graph/runtime/factory.h"
#include "kernels/base/digest.h"
#include "kernels/base/error.h"
#include "kernels/builder/compile_cache.h"
#include "kernels/builder/toolchain.h"
#include "kernels/foreign/ffi/ffi_abi.h"

namespace opbridge {
namespace {

using Dictionary = c10::Dict<std::string, std::string>;
using Strings = std::vector<std::string>;

Dictionary register_ops(const std::shared_ptr<const Module>& module, const std::string& space,
                        const std::optional<Dictionary>& ops) {
  std::optional<OpTexts> given;
  if (ops) {
    given.emplace();
    for (const auto& op : *ops) given->emplace(op.key(), op.value());
  }
  Dictionary registered;
  for (const auto& [name, text] : register_module(module, space, given)) {
    registered.insert(name, text);
  }
  return registered;
}

Dictionary load_module(const std::string& path, const std::string& space,
                       const std::optional<Dictionary>& ops) {
  return register_ops(open_module(path), space, ops);
}

Dictionary load_source(const Strings& sources, const std::string& kit_include, const Strings& flags,
                       const Strings& cuda_flags, const Strings& link_flags, bool emulate,
                       const std::string& space, const std::optional<Dictionary>& ops) {
  const BuildRequest request{
      {sources.begin(), sources.end()}, kit_include, flags, cuda_flags, link_flags, {}, emulate};
  return register_ops(open_module(build_module(request)), space, ops);
}

Dictionary load_inline(const Strings& texts, const Strings& cuda_texts,
                       const std::string& kit_include, const Strings& flags,
                       const Strings& cuda_flags, const Strings& link_flags, bool emulate,
                       const std::string& space, const std::optional<Dictionary>& ops) {
  std::string identity = concat(digest_of(join(texts)), digest_of(join(cuda_texts)));
  if (!flags.empty() || !cuda_flags.empty() || !link_flags.empty())
    identity += std::filesystem::current_path();
  const BuildRequest request{{},         kit_include,
                             flags,      cuda_flags,
                             link_flags, BuildRequest::Generated{texts, identity, cuda_texts},
                             emulate};
  return register_ops(open_module(build_module(request)), space, ops);
}

TORCH_LIBRARY_FRAGMENT(opbridge, library) {
  library.def("load_module(str path, str namespace, Dict(str, str)? ops=None) -> Dict(str, str)",
              load_module);
  const std::string settings =
      "str kit_include, str[] flags, str[] cuda_flags, str[] link_flags, bool emulate, "
      "str namespace, Dict(str, str)? ops) -> Dict(str, str)";
  library.def(("_load_source(str[] sources, " + settings).c_str(), load_source);
  library.def(("_load_inline(str[] texts, str[] cuda_texts, " + settings).c_str(), load_inline);
  library.def("_nvcc_architectures() -> int[]", nvcc_architectures);
  library.def("_set_ffi_folder(str path) -> ()",
              [](const std::string& path) { set_ffi_folder(path); });
}

}  // namespace
}  // namespace opbridge
