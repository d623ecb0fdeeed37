#include "kernels/loader/tvm_abi.h"

#include "kernels/loader/call.h"

namespace opbridge {
namespace {

void set_last_error(const char* message) {
  KernelCall* call = KernelCall::current();
  if (call != nullptr && message != nullptr) call->report(message);
}

}  // namespace

void provide_tvm_services(const SharedLibrary& library) {
  if (void* slot = library.symbol("__TVMAPISetLastError")) {
    *static_cast<decltype(&set_last_error)*>(slot) = &set_last_error;
  }
}

}  // namespace opbridge
