// The kit for kernel authors: include this, write a function over tensor views, and export it.
//
//     template <class T>
//     void scale(opbridge::In<T, 1> x, double factor, opbridge::Out<T, 1> y) {
//       for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i] * factor;
//     }
//     OPBRIDGE_EXPORT(scale, "(x: T[...], factor: float) -> (y: T[...])", float, double);
#pragma once

#include <opbridge/arguments.h>
#include <opbridge/context.h>
#include <opbridge/detail/manifest.h>
#include <opbridge/detail/variant.h>
#include <opbridge/tensor.h>

#ifdef OPBRIDGE_EMULATE
#include <opbridge/emulator/exports.h>
#endif

/// Exports `function<T>` as a CPU kernel for each listed T, or a plain function if none is listed.
/// The op is named after the function, unless the signature starts with a name. Several statements
/// may add variants to one op, if they give the same signature.
#define OPBRIDGE_EXPORT(function, signature, ...) \
  OPBRIDGE_EXPORT_FOR(make_export, "cpu", __COUNTER__, function, signature, __VA_ARGS__)

/// The same, for a host function that launches CUDA kernels on the context's stream.
#ifdef OPBRIDGE_EMULATE
#define OPBRIDGE_EXPORT_CUDA(function, signature, ...)                                    \
  OPBRIDGE_EXPORT_FOR(make_emulated_export, "emulated", __COUNTER__, function, signature, \
                      __VA_ARGS__)
#else
#define OPBRIDGE_EXPORT_CUDA(function, signature, ...) \
  OPBRIDGE_EXPORT_FOR(make_export, "cuda", __COUNTER__, function, signature, __VA_ARGS__)
#endif

// Exports are constant data that the linker gathers. No constructor runs at load, so a module may
// hold code that this processor cannot execute.
#define OPBRIDGE_EXPORT_FOR(make, device, id, function, signature, ...)                          \
  namespace {                                                                                    \
  struct OPBRIDGE_PASTE(OpbridgeFunction, id) {                                                  \
    __VA_OPT__(template <class OpbridgeT>)                                                       \
    static constexpr auto get() { return &function __VA_OPT__(<OpbridgeT>); }                    \
  };                                                                                             \
  constexpr ::opbridge::manifest_detail::ExportRecord OPBRIDGE_PASTE(kOpbridgeExport, id) =      \
      ::opbridge::detail::make<OPBRIDGE_PASTE(OpbridgeFunction, id) __VA_OPT__(, ) __VA_ARGS__>( \
          #function, signature, device);                                                         \
  }                                                                                              \
  OPBRIDGE_EXPORT_SECTION static const ::opbridge::manifest_detail::ExportRecord* const          \
  OPBRIDGE_PASTE(kOpbridgeExportLink, id) = &OPBRIDGE_PASTE(kOpbridgeExport, id)
