// Wraps a typed C++ function as a packed kernel, and describes its parameters. Not for direct use.
//
// The loader holds that description against the signature, so the wrapper checks only the count.
#pragma once

#include <opbridge/context.h>
#include <opbridge/detail/manifest.h>
#include <opbridge/tensor.h>

#include <type_traits>
#include <utility>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace detail {

template <class T>
struct Parameter {
  static_assert(sizeof(T) == 0,
                "a kernel takes an optional leading Context, then only In, Out, StridedIn, "
                "StridedOut, Optional, int64_t, double, float and bool");
};

template <>
struct Parameter<int64_t> {
  static constexpr ArgumentRecord kRecord{"int"};
  static int64_t unpack(OpbridgeValue value) { return value.integer; }
};

template <>
struct Parameter<bool> {
  static constexpr ArgumentRecord kRecord{"bool"};
  static bool unpack(OpbridgeValue value) { return value.integer != 0; }
};

template <>
struct Parameter<double> {
  static constexpr ArgumentRecord kRecord{"float"};
  static double unpack(OpbridgeValue value) { return value.real; }
};

template <>
struct Parameter<float> {
  static constexpr ArgumentRecord kRecord{"float"};
  static float unpack(OpbridgeValue value) { return static_cast<float>(value.real); }
};

template <class T, int Rank, bool IsStrided>
struct Parameter<Tensor<T, Rank, IsStrided>> {
  static constexpr ArgumentRecord kRecord{std::is_const_v<T> ? "in" : "out",
                                          DTypeOf<std::remove_const_t<T>>::kValue, Rank, false,
                                          IsStrided};
  static Tensor<T, Rank, IsStrided> unpack(OpbridgeValue value) {
    const auto* tensor = static_cast<const DLTensor*>(value.pointer);
    return {static_cast<T*>(tensor->data), tensor->shape, tensor->strides};
  }
};

template <class View>
struct Parameter<Optional<View>> {
  using Present = Parameter<View>;
  static constexpr ArgumentRecord kRecord{Present::kRecord.kind, Present::kRecord.dtype,
                                          View::kRank, true, View::kIsStrided};
  static Optional<View> unpack(OpbridgeValue value) {
    return value.pointer == nullptr ? Optional<View>() : Optional<View>(Present::unpack(value));
  }
};

template <auto Function, bool TakesContext, class... Parameters>
struct Wrapper {
  static constexpr int kCount = sizeof...(Parameters);
  static constexpr ArgumentRecord kArguments[kCount + 1] = {Parameter<Parameters>::kRecord...,
                                                            {""}};

  template <size_t... Index>
  static void call([[maybe_unused]] Context context, [[maybe_unused]] const OpbridgeValue* values,
                   std::index_sequence<Index...> /*indices*/) {
    if constexpr (TakesContext) {
      Function(context, Parameter<Parameters>::unpack(values[Index])...);
    } else {
      Function(Parameter<Parameters>::unpack(values[Index])...);
    }
  }

  static int kernel(OpbridgeValue* values, int* /*codes*/, int count, OpbridgeValue* /*result*/,
                    int* /*result_code*/, void* context) noexcept {
    auto* host = static_cast<OpbridgeContext*>(context);
    if (host == nullptr) return -1;
    return guard(host, [&] {
      if (count != kCount) fail("the kernel takes %d arguments, but got %d", kCount, count);
      call(Context(host), values, std::index_sequence_for<Parameters...>{});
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
