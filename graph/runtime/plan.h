// A graph at concrete shapes, with its memory placed and its kernels found: all that a run needs.
// Every kind of graph becomes a Plan, and the executor knows nothing else.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "kernels/base/dtype.h"
#include "kernels/base/error.h"
#include "kernels/loader/call.h"

namespace opbridge {

/// What a kernel returns to make the run throw IndexOutOfRange.
inline constexpr int kIndexErrorStatus = 0x1de7;

class IndexOutOfRange : public Error {
 public:
  using Error::Error;
};

/// Work that the framework does, such as an ATen op or a vendor's composite.
class BackendStep {
 public:
  virtual ~BackendStep() = default;

  /// May be called from several threads at once, and may throw. Every tensor has strides.
  ///
  /// A new result in a kReturned storage has null data. The step puts memory that holds it, in
  /// exactly that layout, into the same position of `returned`. The memory may become a graph's
  /// output, so nothing else may refer to it. Any other result is written in place.
  virtual void run(std::span<const DLTensor* const> operands,
                   std::span<const DLTensor* const> results, std::span<Buffer> returned) const = 0;
};

struct Plan {
  /// Positions in `values` and `storages`.
  enum class ValueId : std::uint32_t {};
  enum class StorageId : std::uint32_t {};

  struct Storage {
    enum class Kind : std::uint8_t {
      kArgument,  ///< The caller's.
      kOutput,    ///< Allocated when a run starts, and handed to the caller.
      kArena,
      kConstant,
      kReturned,  ///< From a backend step. Released after its last reader, unless it is an output.
    };

    Kind kind = Kind::kArena;
    std::size_t bytes = 0;
    /// For kArena: bytes from the arena's start.
    std::size_t arena_offset = 0;
    /// For kConstant: memory that one of the plan's `owners` keeps alive.
    const void* constant = nullptr;
    /// In a plan for a GPU: it is on the CPU instead, and if of kArena, in an arena of its own.
    bool on_cpu = false;
    /// For kArgument: whether steps change it.
    bool is_written = false;
  };

  /// A view of a storage. Any number may share one.
  struct Value {
    DType dtype = DType::kFloat32;
    std::vector<std::int64_t> shape;
    /// In elements, none negative. Empty means compact; TVM's kernels then get null strides.
    std::vector<std::int64_t> strides;
    StorageId storage{};
    /// In bytes. Kernels find it added to the data pointer.
    std::size_t offset = 0;
    /// Whether the step that makes it changes a storage that already has its memory.
    bool is_in_place = false;
  };

  using Argument = std::variant<std::nullptr_t, ValueId, std::int64_t, double>;

  /// A kernel that takes no context sees TVM's dtype codes.
  struct PackedCall {
    Kernel kernel;
    std::vector<Argument> arguments;
  };

  struct BackendCall {
    std::shared_ptr<const BackendStep> step;
    std::vector<ValueId> operands;
  };

  struct Step {
    /// For errors and profiles. Names may repeat.
    std::string name;
    std::variant<PackedCall, BackendCall> call;
    /// What the step writes. A packed call lists them among its arguments too.
    std::vector<ValueId> results;
    /// For profiles: what kind of work it is, and the modules whose calls it stands for.
    std::string op;
    std::vector<std::string> modules;
  };

  /// Starts each error message.
  std::string name;
  DLDevice device = kCpu;
  /// What the kernels assume of arguments and outputs: a power of two, in bytes. An argument that
  /// falls short of it is copied, so it is 1 if any is written. The arena itself is aligned to
  /// kWidestAlignment.
  std::size_t alignment = kAlignment;
  std::size_t arena_bytes = 0;
  std::size_t cpu_arena_bytes = 0;

  std::vector<Storage> storages;
  std::vector<Value> values;
  std::vector<Step> steps;

  /// Inputs, then weights, in the layout that the caller must give them. Each has offset 0 in a
  /// kArgument storage of its own.
  std::vector<ValueId> arguments;
  /// Each has offset 0 in a kOutput or kReturned storage of its own. Anything else that the graph
  /// returns takes a copy step.
  std::vector<ValueId> outputs;

  /// The kernels' modules and the constants' memory.
  std::vector<std::shared_ptr<const void>> owners;

  StorageId add(const Storage& storage);
  ValueId add(Value value);

  [[nodiscard]] const Storage& operator[](StorageId id) const {
    return storages[static_cast<std::size_t>(id)];
  }
  [[nodiscard]] const Value& operator[](ValueId id) const {
    return values[static_cast<std::size_t>(id)];
  }
  /// Whether a backend step must return memory for it.
  [[nodiscard]] bool is_returned(const Value& value) const {
    return (*this)[value.storage].kind == Storage::Kind::kReturned && !value.is_in_place;
  }
  [[nodiscard]] DLDevice device_of(const Value& value) const {
    return (*this)[value.storage].on_cpu ? kCpu : device;
  }
};

[[nodiscard]] std::vector<std::int64_t> compact_strides(std::span<const std::int64_t> shape);

/// From the start of the value's first element to the end of its last.
[[nodiscard]] std::size_t spanned_bytes(const Plan::Value& value);

/// A step that copies between two compact values of one size. Between the CPU and a GPU, it waits
/// for the stream.
[[nodiscard]] Plan::Step copy_step(std::string name, Plan::ValueId from, Plan::ValueId to);

/// As copy_step does, during `call`.
void copy_bytes(const KernelCall& call, void* to, DLDevice to_device, const void* from,
                DLDevice from_device, std::size_t bytes);

/// Throws Error if the plan breaks a rule stated above or would reach outside a storage.
void check_plan(const Plan& plan);

}  // namespace opbridge
