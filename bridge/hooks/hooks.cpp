#include "bridge/hooks/hooks.h"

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
namespace {

struct Script {
  const char* name;
  const char* source;
  /// The GIL guards it.
  void* module = nullptr;
};

Script scripts[] = {
#include "hook_scripts.inc"
};

bool run(Script& script, const std::string& state) {
  constexpr int kFileInput = 257;
  if (script.module == nullptr) {
    void* code = Py_CompileString(script.source, script.name, kFileInput);
    script.module = code == nullptr ? nullptr : PyImport_ExecCodeModule(script.name, code);
    Py_DecRef(code);
  }
  void* result = script.module == nullptr
                     ? nullptr
                     : PyObject_CallMethod(script.module, "after_load", "s", state.c_str());
  if (result == nullptr) PyErr_WriteUnraisable(nullptr);
  Py_DecRef(result);
  return result != nullptr;
}

}  // namespace

std::string hook_sources() {
  std::string all;
  for (const Script& script : scripts) all += script.source;
  return all;
}

void run_hooks(const std::function<std::string()>& state) {
  if (Py_IsInitialized == nullptr || Py_IsInitialized() == 0) return;
  const int gil = PyGILState_Ensure();
  bool succeeded = true;
  for (Script& script : scripts) succeeded &= run(script, state());
  PyGILState_Release(gil);
  if (succeeded) return;
  refuse("the ops were loaded, but PyTorch's Python side could not be told, so torch.compile may ",
         "use stale code. The cause is on standard error.");
}

}  // namespace opbridge
