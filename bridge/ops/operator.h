// A registered op, and the kernels that stand behind it at present.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "kernels/base/brief_lock.h"
#include "kernels/loader/module.h"
#include "kernels/loader/variants.h"
#include "kernels/signature/wiring.h"

namespace opbridge {

class Formula;
struct Operator;

/// Takes the op's inputs and then its outputs, which it fills.
using PythonKernel = std::function<void(const torch::jit::Stack&)>;

/// What computes a call.
enum class Server : std::uint8_t { kModule, kPython, kFormula };

/// One op as one load defined it. It never changes and is never freed, so calls in flight and
/// autograd nodes may point at it across a reload.
struct Definition {
  Definition(std::string qualified_name, std::shared_ptr<const Module> source, Signature parsed)
      : name(std::move(qualified_name)),
        module(std::move(source)),
        signature(std::move(parsed)),
        variants(module.get(), signature) {}

  /// If it is the formula, the op may have none.
  [[nodiscard]] Server server_of(const VariantKey& key) const {
    if (python_kernels[key.cuda]) return Server::kPython;
    return variants.find(key) != nullptr ? Server::kModule : Server::kFormula;
  }

  std::string name;
  /// Null for an op that Python defined.
  std::shared_ptr<const Module> module;
  Signature signature;
  Variants variants;
  /// For the CPU and for CUDA. They come before the module's.
  std::array<PythonKernel, 2> python_kernels;

  /// The signatures of this op and of its chain of backwards: all that tracing can see.
  std::string contract;
  const Operator* op = nullptr;
  /// Null if no backward was declared; `wiring` is then empty.
  const Operator* backward = nullptr;
  Wiring wiring;
  /// Whether it may run on each part of a split of `...`, with its other outputs then added up.
  bool splits_rows = false;
};

/// The dispatcher cannot safely forget an op, so this lasts as long as the process.
struct Operator {
  std::string name;
  /// Null once a reload has dropped the op.
  std::atomic<const Definition*> definition = nullptr;
  /// Takes all the signature's inputs. It is private if one of them is an `rng`.
  std::optional<c10::OperatorHandle> handle;
  /// A private op that also returns the `saved` outputs, if there are any.
  std::optional<c10::OperatorHandle> with_saved;
  /// The names of these two, and of any other dispatcher ops that were declared for it.
  std::set<std::string> declared;

  /// Null if it has none. It stays when the op's module is reloaded.
  [[nodiscard]] std::shared_ptr<const Formula> formula() const {
    const auto lock = lock_briefly(this);
    return formula_;
  }
  [[nodiscard]] bool has_formula() const { return has_formula_.load(std::memory_order_acquire); }
  void set_formula(std::shared_ptr<const Formula> formula) {
    const auto lock = lock_briefly(this);
    formula_.swap(formula);
    has_formula_ = true;
  }

 private:
  std::shared_ptr<const Formula> formula_;
  std::atomic<bool> has_formula_ = false;
};

/// One call, as one of the dispatcher's kernels sees it.
struct Invocation {
  const Definition& definition;
  const c10::OperatorHandle& handle;
  c10::DispatchKeySet keys;
  /// Ends with the inputs. The kernel replaces them with the outputs that are returned.
  torch::jit::Stack& stack;
  bool returns_saved;

  [[nodiscard]] const Signature& signature() const { return definition.signature; }

  [[nodiscard]] std::span<c10::IValue> inputs() const {
    return std::span(stack).last(signature().input_count);
  }

  [[nodiscard]] std::span<const Parameter> outputs() const {
    return std::span(signature().parameters).subspan(signature().input_count);
  }

  [[nodiscard]] bool returns(const Parameter& output) const {
    return returns_saved || !output.saved;
  }

  /// Takes a tensor for each of the signature's outputs, undefined where there is none.
  void finish(std::span<at::Tensor> results) const {
    torch::jit::drop(stack, signature().input_count);
    for (std::size_t index = 0; index < results.size(); ++index) {
      if (returns(outputs()[index])) stack.emplace_back(std::move(results[index]));
    }
  }
};

/// The tensor in an argument, or null for a scalar, None or an undefined tensor.
inline const at::Tensor* tensor_in(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() ? &value.toTensor() : nullptr;
}

inline bool is_inexact(const at::Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

/// The items of a list, or else the argument itself.
inline c10::ArrayRef<c10::IValue> items_of(const c10::IValue& value) {
  return value.isList() ? value.toListRef() : c10::ArrayRef(value);
}

/// Calls `visit(index, tensor)` for each tensor among the inputs, those in lists included.
template <class Visit>
void for_each_tensor(std::span<const c10::IValue> inputs, const Visit& visit) {
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    for (const c10::IValue& item : items_of(inputs[index])) {
      if (const at::Tensor* tensor = tensor_in(item)) visit(index, *tensor);
    }
  }
}

/// The argument with `change` applied to each of its tensors.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (const at::Tensor* tensor = tensor_in(value)) return change(*tensor);
  if (!value.isTensorList()) return value;
  c10::List<at::Tensor> changed;
  for (const c10::IValue& item : value.toListRef()) changed.push_back(change(item.toTensor()));
  return changed;
}

/// Casts the inputs as autocast says, if it is on. The kernels that come before `run_autocast` call
/// it before they check dtypes. A second call changes nothing.
void autocast_inputs(const Invocation& call);

/// Puts a draw in the place of each `rng` that is None.
void draw_random_inputs(const Invocation& call);

/// `input` has `...`, which becomes `leading`.
[[nodiscard]] inline at::Tensor broadcast_to(std::span<const c10::SymInt> leading,
                                             const Parameter& input, const at::Tensor& tensor) {
  c10::SymDimVector shape(leading.begin(), leading.end());
  shape.append(tensor.sym_sizes().end() - input.extents.size(), tensor.sym_sizes().end());
  return tensor.expand_symint(shape);
}

/// The sizes may be symbolic.
[[nodiscard]] Server server_of(const Invocation& call);

/// Runs the call, and records it for `<op>_backward`. `formula` gives what that lacks, or is null.
void record_declared(const Invocation& call, const std::shared_ptr<const Formula>& formula);

// The dispatcher's kernels, from the outermost in. docs/architecture.md names their files.
void run_random_autocast(const Invocation& call);
void run_random(const Invocation& call);
void run_autocast(const Invocation& call);
void run_batched(const Invocation& call);
void run_autograd(const Invocation& call);
void run_in_place(const Invocation& call);
void run_resolved(const Invocation& call);
void run_filled(const Invocation& call);
void run_meta(const Invocation& call);
void run_kernel(const Invocation& call);

}  // namespace opbridge
