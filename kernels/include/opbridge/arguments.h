// A kernel's arguments that are more than one view or one number.
#pragma once

#include <opbridge/context.h>
#include <opbridge/tensor.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {

/// For an argument marked `?`, as in `Optional<In<T, 1>>`. When absent it is false and `data()` is
/// null.
template <class View>
class Optional : public View {
 public:
  Optional() = default;
  OPBRIDGE_HOST_DEVICE explicit Optional(const View& view) : View(view), present_(true) {}
  OPBRIDGE_HOST_DEVICE explicit operator bool() const { return present_; }

 private:
  bool present_ = false;
};

/// For `int?`, `float?` and `bool?`.
template <class T>
  requires(!__is_class(T))
class Optional<T> {
 public:
  Optional() = default;
  OPBRIDGE_HOST_DEVICE explicit Optional(T value) : value_(value), present_(true) {}
  OPBRIDGE_HOST_DEVICE explicit operator bool() const { return present_; }
  OPBRIDGE_HOST_DEVICE T operator*() const {
    detail::check_present(present_);
    return value_;
  }
  [[nodiscard]] OPBRIDGE_HOST_DEVICE T value_or(T other) const { return present_ ? value_ : other; }

 private:
  T value_{};
  bool present_ = false;
};

namespace detail {

template <class View>
View view_of(const DLTensor& tensor) {
  return {static_cast<typename View::Element*>(tensor.data), tensor.shape, tensor.strides};
}

}  // namespace detail

/// For `list T[*]`, as in `List<In<T, 1>>`. It lives on the host; its views can go to a device.
template <class View>
class List {
 public:
  explicit List(const OpbridgeList& list) : list_(list) {}

  [[nodiscard]] int64_t size() const { return list_.count; }
  View operator[](int64_t index) const {
    return detail::view_of<View>(*list_.items[detail::checked(index, size())]);
  }

 private:
  OpbridgeList list_;
};

/// For an output with a `dyn` extent.
template <class T, int Rank>
class Dyn {
 public:
  Dyn(OpbridgeContext* host, DLTensor* output) : host_(host), output_(output) {}

  /// Takes a size for each `dyn` extent. Call it once, and not from within `parallel_for`.
  template <class... Size>
  [[nodiscard]] Out<T, Rank> allocate(Size... size) const {
    const int64_t sizes[] = {static_cast<int64_t>(size)...};
    if (host_->allocate_output(host_, output_, sizes, sizeof...(Size)) != 0) {
      fail("cannot allocate an output");
    }
    return detail::view_of<Out<T, Rank>>(*output_);
  }

 private:
  OpbridgeContext* host_;
  DLTensor* output_;
};

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
