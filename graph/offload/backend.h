// A library that runs composites: what it takes on, and how it loads one. See docs/backends.md.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graph/offload/composite.h"
#include "graph/runtime/plan.h"

namespace opbridge {

struct Pattern {
  enum class Layout : std::uint8_t {
    /// The operands and results keep the strides that `accepts` saw.
    kAsGiven,
    /// `data`, `residual` and the results will be compact, with axis 1 innermost.
    kChannelsLast,
    /// The same, except that `data` keeps the strides that `accepts` saw.
    kPlanesToChannelsLast,
  };

  /// Whether a step applies the bias, the residual and the activation that a composite has.
  enum class Epilogue : std::uint8_t { kNone, kAny };

  Layout layout = Layout::kAsGiven;
  bool (*accepts)(const Composite& composite) = nullptr;
  /// Called once, when the graph is loaded. The step must copy or share the constants that it
  /// needs, and take extents and strides from each run's tensors.
  std::shared_ptr<const BackendStep> (*load)(const Composite& composite,
                                             const Host& host) = nullptr;
};

/// For a step class that has a static `accepts`, and a constructor that does the loading. It is
/// offered only composites with this root.
template <class Root, class Step>
[[nodiscard]] Pattern pattern_of(Pattern::Layout layout, Pattern::Epilogue epilogue) {
  constexpr auto kAny = [](const Composite& composite) {
    return composite.is<Root>() && Step::accepts(composite);
  };
  constexpr auto kBare = [](const Composite& composite) {
    return composite.is<Root>() && !composite.has_epilogue() && Step::accepts(composite);
  };
  return {layout, epilogue == Pattern::Epilogue::kAny ? +kAny : +kBare,
          [](const Composite& composite, const Host& host) -> std::shared_ptr<const BackendStep> {
            return std::make_shared<const Step>(composite, host);
          }};
}

struct Backend {
  std::string name;
  /// Of the backends that accept a composite, the one with the highest priority gets it.
  int priority = 0;
  /// Whether its steps return their results' memory, rather than write into the arena.
  bool returns_results = false;
  /// Whether a step of a narrow product reads the dtypes of its factors and its first result from
  /// each run's tensors. A pass may then make those float32 or bfloat16.
  bool follows_dtypes = false;
  std::vector<Pattern> patterns;
  /// Optional. One step that does the work of two of this backend's, or null. `first` has one
  /// operand, which takes the place of `between` as the first of `second`.
  std::shared_ptr<const BackendStep> (*join)(const std::shared_ptr<const BackendStep>& first,
                                             const std::shared_ptr<const BackendStep>& second,
                                             const Value& between) = nullptr;
};

/// For the initialiser of a global variable in the backend's own file. Not safe later.
bool register_backend(Backend backend);

/// By falling priority.
[[nodiscard]] std::span<const Backend> backends();

}  // namespace opbridge
