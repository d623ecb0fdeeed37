// The call of an exported host function, which decides what memory is the device's.
#define OPBRIDGE_EXTRA_CPU_LEVEL  // This is no module, so it wants the records and no manifest.
#include <cxxabi.h>
#include <opbridge/detail/manifest.h>

#include <csetjmp>
#include <cstring>
#include <exception>
#include <memory>
#include <span>
#include <utility>

#include "kernels/emulator/device.h"

namespace opbridge::emulator {
namespace {

using manifest_detail::ArgumentRecord;
using manifest_detail::VariantRecord;

std::size_t bytes_spanned(const DLTensor& tensor) {
  std::int64_t last = 0;
  std::int64_t compact = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 0) return 0;
    last += (tensor.shape[axis] - 1) * (tensor.strides == nullptr ? compact : tensor.strides[axis]);
    compact *= tensor.shape[axis];
  }
  return (last + 1) * (tensor.dtype.bits / 8);
}

/// Stands between the function and the host's context, to learn of the memory that it is given.
class HostFunctionCall : public OpbridgeContext {
 public:
  explicit HostFunctionCall(OpbridgeContext* host)
      : OpbridgeContext{
            .size = sizeof(OpbridgeContext),
            .stream = nullptr,
            .thread_count = [](OpbridgeContext* /*self*/) { return 1; },
            .parallel_for = [](OpbridgeContext* /*self*/, std::int64_t count,
                               std::int64_t /*grain*/, OpbridgeRangeBody body,
                               void* closure) { return body(closure, 0, count); },
            .allocate_workspace = [](OpbridgeContext* self,
                                     std::size_t bytes) { return of(self).workspace(bytes); },
            .set_error = [](OpbridgeContext* self,
                            const char* message) { of(self).device_.record(message); },
            .allocate_output = [](OpbridgeContext* self, DLTensor* output,
                                  const std::int64_t* sizes,
                                  int count) { return of(self).size_output(output, sizes, count); },
        },
        host_(host) {
    Device::is_ours = true;
  }
  HostFunctionCall(const HostFunctionCall&) = delete;
  HostFunctionCall& operator=(const HostFunctionCall&) = delete;

  ~HostFunctionCall() {
    Device::is_ours = false;
    device_.memory.end_call();
    device_.configurations.clear();
    device_.fault.reset();
  }

  int run(const VariantRecord& variant, OpbridgeValue* values, int* codes, int count) {
    poison_ = poison_for(device_.calls[&variant]++);
    for (int at = 0; at < std::min(count, variant.argument_count); ++at) {
      lend(variant.arguments[at], values[at], codes[at], concat("argument ", at + 1));
    }
    const auto* code = reinterpret_cast<const void*>(variant.kernel);
    device_.stray_calls.check(code);
    const int status = call(variant.kernel, values, codes, count);
    device_.stray_calls.check(code);
    if (!device_.fault) return status;
    host_->set_error(host_, device_.fault->c_str());
    return -1;
  }

 private:
  /// A fault that cannot unwind, as from a `noexcept` function, jumps back here instead.
  int call(OpbridgeKernel kernel, OpbridgeValue* values, int* codes, int count) {
    static std::jmp_buf escape;
    static std::terminate_handler usual = nullptr;
    usual = std::set_terminate([] {
      if (!Device::is_ours || !Device::get().fault) usual();
      abi::__cxa_end_catch();
      std::longjmp(escape, 1);
    });
    const std::unique_ptr<void, void (*)(void*)> restore(this,
                                                         [](void*) { std::set_terminate(usual); });
    if (setjmp(escape) != 0) return -1;
    return kernel(values, codes, count, nullptr, nullptr, static_cast<OpbridgeContext*>(this));
  }

  static HostFunctionCall& of(OpbridgeContext* self) {
    return *static_cast<HostFunctionCall*>(self);
  }

  void lend(Region::Kind kind, const DLTensor& tensor, const std::string& name) {
    const std::string shape = join(std::span(tensor.shape, tensor.ndim));
    device_.memory.lend(kind, concat(name, " (of shape [", shape, "])"), tensor.data,
                        bytes_spanned(tensor));
  }

  void lend(const ArgumentRecord& argument, OpbridgeValue value, int code,
            const std::string& name) {
    const std::string_view use = argument.kind;
    const Region::Kind kind = use == "in" ? Region::Kind::kInput : Region::Kind::kGlobal;
    if (code == kOpbridgeTensor && use != "dyn") {
      lend(kind, *static_cast<const DLTensor*>(value.pointer), name);
    }
    if (code != kOpbridgeList) return;
    const auto& list = *static_cast<const OpbridgeList*>(value.pointer);
    for (std::int64_t at = 0; at < list.count; ++at) {
      lend(kind, *list.items[at], concat("item ", at, " of ", name));
    }
  }

  void* workspace(std::size_t bytes) {
    void* data = host_->allocate_workspace(host_, bytes);
    if (data == nullptr) return nullptr;
    device_.memory.lend(Region::Kind::kGlobal, concat("workspace ", ++workspaces_), data, bytes);
    return std::memset(data, poison_, bytes);
  }

  int size_output(DLTensor* output, const std::int64_t* sizes, int count) {
    const int status = host_->allocate_output(host_, output, sizes, count);
    if (status == 0) lend(Region::Kind::kGlobal, *output, "a dyn output");
    return status;
  }

  OpbridgeContext* host_;
  Device& device_ = Device::get();
  std::scoped_lock<std::recursive_mutex> lock_{device_.mutex};
  int workspaces_ = 0;
  int poison_ = 0;
};

}  // namespace

int run_host_function(const VariantRecord& variant, OpbridgeValue* values, int* codes, int count,
                      OpbridgeContext* host) noexcept {
  try {
    return HostFunctionCall(host).run(variant, values, codes, count);
  } catch (const std::exception& error) {
    host->set_error(host, error.what());
    return -1;
  }
}

}  // namespace opbridge::emulator
