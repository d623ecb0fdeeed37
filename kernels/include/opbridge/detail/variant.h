// Wraps a typed C++ function as a packed kernel, and describes its parameters. Not for direct use.
//
// The loader holds that description against the signature, so the wrapper checks only the count.
#pragma once

#include <opbridge/arguments.h>
#include <opbridge/context.h>
#include <opbridge/detail/manifest.h>
#include <opbridge/tensor.h>

#include <type_traits>
#include <utility>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace detail {

using manifest_detail::ArgumentRecord;
using manifest_detail::ExportRecord;
using manifest_detail::VariantRecord;

/// One packed argument.
struct Packed {
  OpbridgeValue value;
  int code;
  OpbridgeContext* host;
};

template <class T>
struct Parameter {
  static_assert(sizeof(T) == 0,
                "a kernel takes an optional leading Context, then only In, Out, StridedIn, "
                "StridedOut, Optional, List, Dyn, int64_t, double, float, bool and enumerations");
};

template <class T>
  requires(std::is_same_v<T, int64_t> || std::is_enum_v<T>)
struct Parameter<T> {
  static constexpr ArgumentRecord kRecord{std::is_enum_v<T> ? "choice" : "int"};
  static T unpack(Packed packed) { return static_cast<T>(packed.value.integer); }
};

template <>
struct Parameter<bool> {
  static constexpr ArgumentRecord kRecord{"bool"};
  static bool unpack(Packed packed) { return packed.value.integer != 0; }
};

template <class T>
  requires(std::is_same_v<T, double> || std::is_same_v<T, float>)
struct Parameter<T> {
  static constexpr ArgumentRecord kRecord{"float"};
  static T unpack(Packed packed) { return static_cast<T>(packed.value.real); }
};

template <class T, int Rank, bool IsStrided>
struct Parameter<Tensor<T, Rank, IsStrided>> {
  static constexpr ArgumentRecord kRecord{std::is_const_v<T> ? "in" : "out",
                                          DTypeOf<std::remove_const_t<T>>::kValue, Rank, IsStrided};
  static Tensor<T, Rank, IsStrided> unpack(Packed packed) {
    return view_of<Tensor<T, Rank, IsStrided>>(*static_cast<const DLTensor*>(packed.value.pointer));
  }
};

constexpr ArgumentRecord marked(ArgumentRecord record, bool ArgumentRecord::* flag) {
  record.*flag = true;
  return record;
}

template <class Value>
struct Parameter<Optional<Value>> {
  static constexpr ArgumentRecord kRecord =
      marked(Parameter<Value>::kRecord, &ArgumentRecord::optional);
  static Optional<Value> unpack(Packed packed) {
    return packed.code == kOpbridgeNull ? Optional<Value>()
                                        : Optional<Value>(Parameter<Value>::unpack(packed));
  }
};

template <class View>
struct Parameter<List<View>> {
  static constexpr ArgumentRecord kRecord = marked(Parameter<View>::kRecord, &ArgumentRecord::list);
  static List<View> unpack(Packed packed) {
    return List<View>(*static_cast<const OpbridgeList*>(packed.value.pointer));
  }
};

template <class T, int Rank>
struct Parameter<Dyn<T, Rank>> {
  static constexpr ArgumentRecord kRecord{"dyn", DTypeOf<T>::kValue, Rank};
  static Dyn<T, Rank> unpack(Packed packed) {
    return {packed.host, static_cast<DLTensor*>(packed.value.pointer)};
  }
};

template <auto Function, bool TakesContext, class... Parameters>
struct Wrapper {
  static constexpr int kCount = sizeof...(Parameters);
  static constexpr ArgumentRecord kArguments[kCount + 1] = {Parameter<Parameters>::kRecord...,
                                                            {""}};

  template <size_t... Index>
  static void call([[maybe_unused]] OpbridgeContext* host,
                   [[maybe_unused]] const OpbridgeValue* values, [[maybe_unused]] const int* codes,
                   std::index_sequence<Index...> /*indices*/) {
    if constexpr (TakesContext) {
      Function(Context(host),
               Parameter<Parameters>::unpack({values[Index], codes[Index], host})...);
    } else {
      Function(Parameter<Parameters>::unpack({values[Index], codes[Index], host})...);
    }
  }

  static int kernel(OpbridgeValue* values, int* codes, int count, OpbridgeValue* /*result*/,
                    int* /*result_code*/, void* context) noexcept {
    auto* host = static_cast<OpbridgeContext*>(context);
    if (host == nullptr) return -1;
    return guard(host, [&] {
      if (count != kCount) fail("the kernel takes %d arguments, but got %d", kCount, count);
      call(host, values, codes, std::index_sequence_for<Parameters...>{});
    });
  }

  static constexpr VariantRecord kRecord{&kernel, kArguments, kCount};
};

template <auto Function, class... Parameters>
struct WrapperFor : Wrapper<Function, false, Parameters...> {};
template <auto Function, class... Parameters>
struct WrapperFor<Function, Context, Parameters...> : Wrapper<Function, true, Parameters...> {};

template <auto Function, class... Parameters>
constexpr VariantRecord make_variant(void (* /*function*/)(Parameters...)) {
  return WrapperFor<Function, std::remove_cvref_t<Parameters>...>::kRecord;
}

template <class Source, class... Types>
struct Variants {
  static constexpr int kCount = sizeof...(Types);
  static constexpr VariantRecord kRecords[kCount] = {
      make_variant<Source::template get<Types>()>(Source::template get<Types>())...};
};

template <class Source>
struct Variants<Source> {
  static constexpr int kCount = 1;
  static constexpr VariantRecord kRecords[kCount] = {make_variant<Source::get()>(Source::get())};
};

template <class Source, class... Types>
constexpr ExportRecord make_export(const char* name, const char* signature, const char* device) {
  using All = Variants<Source, Types...>;
  return {name, signature, device, OPBRIDGE_CPU_LEVEL, All::kRecords, All::kCount};
}

}  // namespace detail
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
