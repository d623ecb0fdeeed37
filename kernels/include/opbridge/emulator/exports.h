// How OPBRIDGE_EXPORT_CUDA exports a host function when it is emulated. Not for direct use.
#pragma once

#include <opbridge/detail/variant.h>
#include <opbridge/emulator/runtime.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace detail {

template <class All, class Indices = std::make_index_sequence<All::kCount>>
struct Emulated;

template <class All, size_t... Index>
struct Emulated<All, std::index_sequence<Index...>> {
  template <size_t At>
  static int kernel(OpbridgeValue* values, int* codes, int count, OpbridgeValue* /*result*/,
                    int* /*result_code*/, void* context) noexcept {
    return emulator::run_host_function(All::kRecords[At], values, codes, count,
                                       static_cast<OpbridgeContext*>(context));
  }

  static constexpr VariantRecord kRecords[] = {
      {&kernel<Index>, All::kRecords[Index].arguments, All::kRecords[Index].argument_count}...};
};

template <class Source, class... Types>
constexpr ExportRecord make_emulated_export(const char* name, const char* signature,
                                            const char* device) {
  using All = Variants<Source, Types...>;
  return {name, signature, device, OPBRIDGE_CPU_LEVEL, Emulated<All>::kRecords, All::kCount};
}

}  // namespace detail
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
