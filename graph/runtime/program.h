// A graph of any kind, without its weights, as the op, the nn.Module and the C++ API see it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/ir/size.h"
#include "graph/runtime/executor.h"

namespace opbridge {

class BundleWriter;

/// Immutable, and safe to use from any thread.
class Program {
 public:
  static constexpr std::int64_t kAnySize = -1;
  /// The device of a program that runs on whichever GPU its arguments are on.
  static constexpr DLDevice kAnyGpu{kDLCUDA, -1};

  struct Argument {
    std::string name;
    DType dtype = DType::kFloat32;
    /// An input's extents may be kAnySize.
    std::vector<std::int64_t> shape;
    /// In a program for a GPU: it is on the CPU instead.
    bool on_cpu = false;
  };

  struct Output {
    DType dtype = DType::kFloat32;
    Sizes shape;
    /// Outputs are dense. This lists the axes from outermost to innermost; empty means in order.
    std::vector<std::int64_t> axis_order;
    bool on_cpu = false;
  };

  /// What takes the place of the interface's arguments and outputs where some inputs have axes of
  /// length 0 or 1. Here kAnySize stands for 2 or more.
  struct Alternative {
    std::vector<Argument> arguments;
    std::vector<Output> outputs;
  };

  struct Interface {
    /// Starts each error message.
    std::string name;
    DLDevice device = kCpu;
    /// Inputs, then weights, with distinct names.
    std::vector<Argument> arguments;
    std::size_t input_count = 0;
    std::vector<Output> outputs;
    /// How Python arranges the inputs and outputs, in its own terms. Empty if they are plain lists.
    std::string convention;
    std::vector<Alternative> alternatives;
    /// As in Graph.
    std::vector<std::size_t> writes;
    bool bumps_versions = true;

    [[nodiscard]] DLDevice device_of(const Argument& argument) const {
      return argument.on_cpu ? kCpu : device;
    }
    [[nodiscard]] std::span<const Argument> inputs() const {
      return std::span(arguments).first(input_count);
    }
    [[nodiscard]] std::span<const Argument> weights() const {
      return std::span(arguments).subspan(input_count);
    }
  };

  virtual ~Program() = default;

  [[nodiscard]] virtual const Interface& interface() const = 0;

  /// `arguments` have strides, and agree with the interface in dtype, device, rank and fixed
  /// extents. Throws Error if the other extents do not suit each other. The plan may ask for other
  /// strides; the caller then copies.
  [[nodiscard]] virtual std::shared_ptr<const Executor> executor_for(
      std::span<const DLTensor> arguments) const = 0;

  /// Which reader opens its bundles.
  [[nodiscard]] virtual std::string_view kind() const = 0;

  /// Adds all that the reader needs, apart from the weights' values. Programs that write the same
  /// bytes are taken to be the same program. The writer may borrow from `*this`.
  virtual void write(BundleWriter& writer) const = 0;

  /// Adds code that a reader could do without, and that is no part of the program's identity.
  virtual void write_spare_code(BundleWriter& /*writer*/) const {}

  /// For people: its steps and its memory.
  [[nodiscard]] virtual std::string explain() const = 0;
};

/// For a program on kAnyGpu: the GPU of its arguments, or if none is on one, the current one.
[[nodiscard]] inline DLDevice gpu_for(std::span<const DLTensor> arguments, const Host& host) {
  for (const DLTensor& argument : arguments) {
    if (argument.device.device_type == kDLCUDA) return argument.device;
  }
  return {kDLCUDA, host.current_gpu()};
}

}  // namespace opbridge
