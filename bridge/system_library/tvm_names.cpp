// The names that a TVM system library leaves undefined, for programs that link one in. They are
// hidden, so a real TVM in the same process keeps its own.
#include <cstdint>

extern "C" {
void* opbridge_tvm_service(const char* name);
void opbridge_tvm_register(const char* name, void* address);
}

#define OPBRIDGE_FORWARD(Result, name, parameters, arguments)                                   \
  extern "C" Result name parameters {                                                           \
    static const auto service = reinterpret_cast<decltype(&name)>(opbridge_tvm_service(#name)); \
    return service arguments;                                                                   \
  }

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the names are TVM's.
// clang-format off
OPBRIDGE_FORWARD(void, TVMAPISetLastError, (const char* message), (message))
OPBRIDGE_FORWARD(int, TVMBackendGetFuncFromEnv, (void* module, const char* name, void** function),
                 (module, name, function))
OPBRIDGE_FORWARD(int, TVMFuncCall,
                 (void* function, void* values, int* codes, int count, void* result, int* code),
                 (function, values, codes, count, result, code))
OPBRIDGE_FORWARD(void*, TVMBackendAllocWorkspace,
                 (int type, int id, std::uint64_t bytes, int code, int bits),
                 (type, id, bytes, code, bits))
OPBRIDGE_FORWARD(int, TVMBackendFreeWorkspace, (int type, int id, void* data), (type, id, data))
OPBRIDGE_FORWARD(int, TVMBackendParallelLaunch, (void* task, void* data, int count),
                 (task, data, count))
OPBRIDGE_FORWARD(int, TVMBackendParallelBarrier, (int task, void* group), (task, group))
OPBRIDGE_FORWARD(int, TVMBackendRunOnce, (void** done, void* action, void* data, int bytes),
                 (done, action, data, bytes))
OPBRIDGE_FORWARD(float, __gnu_h2f_ieee, (std::uint16_t half), (half))
OPBRIDGE_FORWARD(std::uint16_t, __gnu_f2h_ieee, (float value), (value))
// clang-format on

extern "C" int TVMBackendRegisterSystemLibSymbol(const char* name, void* address) {
  opbridge_tvm_register(name, address);
  return 0;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
