#include "kernels/foreign/tvm/tvm_system.h"

#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "kernels/base/error.h"
#include "kernels/foreign/tvm/tvm_abi.h"

namespace opbridge {
namespace {

struct Registry {
  struct Symbol {
    void* address;
    bool ambiguous = false;
  };

  std::mutex mutex;
  std::map<std::string, Symbol, std::less<>> symbols;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

}  // namespace

void register_system_symbol(std::string_view name, void* address) {
  const std::scoped_lock lock(registry().mutex);
  Registry::Symbol& symbol =
      registry().symbols.emplace(name, Registry::Symbol{address}).first->second;
  symbol.ambiguous |= symbol.address != address;
}

void* system_symbol(std::string_view name) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().symbols.find(name);
  if (found == registry().symbols.end()) return nullptr;
  if (found->second.ambiguous) {
    refuse("two system libraries registered ", name, ". Build each with a prefix of its own.");
  }
  return found->second.address;
}

void link_system_imports(const std::string& prefix, const std::vector<TvmCudaCode>& code,
                         const std::string& name) {
  auto* context = static_cast<const TvmImports**>(system_symbol(concat(prefix, kTvmContextSymbol)));
  const std::scoped_lock lock(registry().mutex);
  if (context != nullptr && *context == nullptr) *context = new TvmImports(code, name);
}

}  // namespace opbridge
