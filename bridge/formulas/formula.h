// A function of tensors and scalars that Python can trace, with the graphs that it has given so
// far.
//
// Each of its derivatives is another formula, so any order and any composition follow by recursion.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "bridge/formulas/arithmetic.h"

namespace opbridge {

class GraphHandle;

/// One for each of a formula's results, undefined where it has none.
using Results = c10::SmallVector<at::Tensor, 4>;
/// One flag for each of a formula's tensors.
using Mask = c10::SmallVector<bool, 16>;

/// Readers take no lock, so nothing is removed before the list's own end.
template <class Item>
class GrowingList {
 public:
  GrowingList() = default;
  GrowingList(const GrowingList&) = delete;
  GrowingList& operator=(const GrowingList&) = delete;
  ~GrowingList() {
    for (const Link* at = first_; at != nullptr;) delete std::exchange(at, at->next);
  }

  template <class Predicate>
  [[nodiscard]] const Item* find(const Predicate& is_wanted) const {
    for (const Link* at = first_.load(std::memory_order_acquire); at != nullptr; at = at->next) {
      if (is_wanted(at->item)) return &at->item;
    }
    return nullptr;
  }

  const Item& add(Item item) {
    auto* link = new Link{std::move(item), first_.load()};
    while (!first_.compare_exchange_weak(link->next, link)) {
    }
    return link->item;
  }

 private:
  struct Link {
    Item item;
    const Link* next;
  };

  std::atomic<const Link*> first_ = nullptr;
};

/// Safe from any thread.
class OPBRIDGE_CORE_API Formula {
 public:
  /// What each derived formula takes and gives. The scalars stay as they are.
  enum class Derivation : std::uint8_t {
    /// The tensors, then a gradient for each result. A gradient for each tensor in the mask.
    kReverse,
    /// The tensors, then a tangent for each one in the mask. A tangent for each result.
    kForward,
    /// The tensors, those in the mask with a batch axis first. The results, all with that axis.
    kBatched,
  };

  /// What one trace gave.
  struct Trace {
    struct Argument {
      /// An int is passed as a tensor of shape `(max(n, 0), max(-n, 0), 0)`, and a float as a 0-dim
      /// tensor.
      enum class Kind : std::uint8_t { kTensor, kInt, kFloat32, kFloat64 };
      Kind kind;
      /// For a tensor, its position.
      Arithmetic value;
    };

    /// Null if PyTorch must run the function itself.
    std::shared_ptr<GraphHandle> graph;
    /// It serves the calls for which all these hold.
    std::vector<Arithmetic> conditions;
    std::vector<Argument> arguments;
    /// For each result, its position among the graph's outputs.
    std::vector<std::optional<std::size_t>> results;
    /// Whatever else the tracer made, for it to find again.
    std::shared_ptr<void> companion;
  };

  /// Past this many traces for one set of dtypes and ranks, PyTorch runs the calls that fit none.
  static constexpr std::size_t kMaxTraces = 16;

  Formula() = default;
  Formula(const Formula&) = delete;
  Formula& operator=(const Formula&) = delete;
  virtual ~Formula() = default;

  /// For dense tensors with data of their own. Autograd sees nothing.
  [[nodiscard]] Results run(const Operands& operands) const;

  /// The one that `run` would use. Null once there are too many.
  [[nodiscard]] const Trace* find_trace(const Operands& operands) const;

  /// Calls the function as any PyTorch code would, so that tracers, modes and subclasses see its
  /// ops. Those of `known` that are defined replace its results' values, but not their derivatives.
  [[nodiscard]] virtual Results open(const Operands& operands, at::TensorList known) const = 0;

  [[nodiscard]] const std::shared_ptr<const Formula>& derived(Derivation how,
                                                              const Mask& mask) const;

 private:
  using Key = c10::SmallVector<std::int64_t, 32>;
  struct Variant {
    Key key;
    Trace trace;
  };
  struct Derived {
    Derivation how;
    Mask mask;
    std::shared_ptr<const Formula> formula;
  };

  [[nodiscard]] virtual Trace trace(const Operands& operands) const = 0;
  /// As `run`, where there is no graph.
  [[nodiscard]] virtual Results run_in_python(const Operands& operands) const = 0;
  [[nodiscard]] virtual std::shared_ptr<const Formula> derive(Derivation how,
                                                              const Mask& mask) const = 0;

  [[nodiscard]] static Key key_of(const Operands& operands);

  mutable GrowingList<Variant> variants_;
  mutable GrowingList<Derived> derived_;
};

using FormulaPointer = std::shared_ptr<const Formula>;

}  // namespace opbridge
