// What a module without a manifest expects of its host: the services of TVM's runtime.
#pragma once

#include "kernels/loader/shared_library.h"

namespace opbridge {

/// Points the library's service variables, such as `__TVMAPISetLastError`, at our functions.
void provide_tvm_services(const SharedLibrary& library);

}  // namespace opbridge
