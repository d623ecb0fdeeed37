#include "bridge/ops/compiler_guard.h"

#include "compiler_guard_source.h"
#include "kernels/base/error.h"

// From CPython's stable ABI. They are null in a process that has no interpreter.
// NOLINTBEGIN(readability-identifier-naming)
#define OPBRIDGE_IF_PYTHON extern "C" __attribute__((weak, visibility("default")))
OPBRIDGE_IF_PYTHON int Py_IsInitialized();
OPBRIDGE_IF_PYTHON int PyGILState_Ensure();
OPBRIDGE_IF_PYTHON void PyGILState_Release(int state);
OPBRIDGE_IF_PYTHON void* Py_CompileString(const char* source, const char* name, int start);
OPBRIDGE_IF_PYTHON void* PyImport_ExecCodeModule(const char* name, void* code);
OPBRIDGE_IF_PYTHON void* PyObject_CallMethod(void* object, const char* name, const char* format,
                                             ...);
OPBRIDGE_IF_PYTHON void PyErr_WriteUnraisable(void* context);
OPBRIDGE_IF_PYTHON void Py_DecRef(void* object);
// NOLINTEND(readability-identifier-naming)

namespace opbridge {

void guard_compiler(std::string (*digest)(), bool reloaded) {
  if (Py_IsInitialized == nullptr || Py_IsInitialized() == 0) return;
  constexpr int kFileInput = 257;
  constexpr const char* kName = "_opbridge_compiler_guard";
  const int state = PyGILState_Ensure();
  static void* module = nullptr;  // The GIL guards it.
  if (module == nullptr) {
    void* code = Py_CompileString(kCompilerGuardSource, kName, kFileInput);
    module = code == nullptr ? nullptr : PyImport_ExecCodeModule(kName, code);
    Py_DecRef(code);
  }
  void* result = module == nullptr
                     ? nullptr
                     : PyObject_CallMethod(module, "after_load", "si", digest().c_str(),
                                           static_cast<int>(reloaded));
  if (result == nullptr) PyErr_WriteUnraisable(nullptr);
  Py_DecRef(result);
  PyGILState_Release(state);
  if (result == nullptr) {
    refuse("the ops were loaded, but torch.compile could not be told, so it may use stale code. ",
           "The cause is on standard error.");
  }
}

}  // namespace opbridge
