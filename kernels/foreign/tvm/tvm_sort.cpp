#include "kernels/foreign/tvm/tvm_sort.h"

#include <opbridge/half.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <string_view>
#include <type_traits>
#include <utility>

#include "kernels/base/error.h"
#include "kernels/foreign/tvm/tvm_abi.h"

namespace opbridge {
namespace {

constexpr int kStringCode = 11;
constexpr int kNDArrayCode = 13;
constexpr int kBoolCode = 15;
constexpr std::uint64_t kTopBit = std::uint64_t{1} << 63;

const OpbridgeValue& argument(PackedArguments arguments, std::size_t at, int code, int other_code) {
  if (at >= arguments.values.size() ||
      (arguments.codes[at] != code && arguments.codes[at] != other_code)) {
    refuse("argument ", at, " is missing or has the wrong type");
  }
  return arguments.values[at];
}

const DLTensor* tensor(PackedArguments arguments, std::size_t at) {
  const auto* found =
      static_cast<const DLTensor*>(argument(arguments, at, kOpbridgeTensor, kNDArrayCode).pointer);
  if (found->device.device_type != kDLCPU) refuse("argument ", at, " is not on the CPU");
  return found;
}

std::int64_t integer(PackedArguments arguments, std::size_t at) {
  return argument(arguments, at, kOpbridgeInt, kBoolCode).integer;
}

char* start_of(const DLTensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

std::int64_t product(const DLTensor& tensor, std::int64_t begin, std::int64_t end) {
  std::int64_t count = 1;
  for (auto axis = begin; axis < end; ++axis) count *= tensor.shape[axis];
  return count;
}

/// Calls `body` with the tensor's data as a pointer of the right type.
template <class Body>
void with_elements(const DLTensor& tensor, const Body& body) {
  void* const data = start_of(tensor);
  switch (from_tvm(tensor.dtype).value_or(DType::kComplex64)) {
    case DType::kUInt8:
      return body(static_cast<std::uint8_t*>(data));
    case DType::kInt8:
      return body(static_cast<std::int8_t*>(data));
    case DType::kInt32:
      return body(static_cast<std::int32_t*>(data));
    case DType::kInt64:
      return body(static_cast<std::int64_t*>(data));
    case DType::kFloat16:
      return body(static_cast<Half*>(data));
    case DType::kFloat32:
      return body(static_cast<float*>(data));
    case DType::kFloat64:
      return body(static_cast<double*>(data));
    default:
      refuse("it does not take dtype code ", +tensor.dtype.code, " of ", +tensor.dtype.bits,
             " bits");
  }
}

/// An unsigned number that sorts as `value` does, so that one sort serves every dtype.
template <class T>
std::uint64_t key_of(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::uint64_t>(std::int64_t{value}) ^ kTopBit;
  } else {
    const double real = static_cast<Wide<T>>(value) + 0.0;  // The sum turns -0 into 0.
    if (std::isnan(real)) return UINT64_MAX;
    const auto bits = std::bit_cast<std::uint64_t>(real);
    return (bits & kTopBit) != 0 ? ~bits : bits | kTopBit;
  }
}

struct Sorting {
  const DLTensor* data = nullptr;
  /// Either may be null.
  const DLTensor* values = nullptr;
  const DLTensor* indices = nullptr;
  std::int64_t axis = 0;
  bool ascending = true;
  /// Below 1 means the whole axis.
  std::int64_t wanted = 0;
  /// If given, each row's number of items to sort. The others stay where they are.
  const DLTensor* counts = nullptr;
};

class Sorter {
 public:
  explicit Sorter(const Sorting& job) : job_(job) {
    const DLTensor& data = *job.data;
    const std::int64_t axis = job.axis < 0 ? job.axis + data.ndim : job.axis;
    if (axis < 0 || axis >= data.ndim) refuse("axis ", job.axis, " is out of range");
    outer_ = product(data, 0, axis);
    inner_ = product(data, axis + 1, data.ndim);
    length_ = data.shape[axis];
    room_ = job.wanted < 1 ? length_ : job.wanted;
    if (room_ > length_) refuse("k is ", room_, ", but the axis has ", length_, " items");
    check_size(job.values, room_);
    check_size(job.indices, room_);
    check_size(job.counts, 1);
    if (job.values != nullptr && job.values->dtype.bits != data.dtype.bits) {
      refuse("its values and its data have different dtypes");
    }
    if (job.counts != nullptr && from_tvm(job.counts->dtype) != DType::kInt32) {
      refuse("its counts are not int32");
    }
  }

  void run(KernelCall& call) const {
    auto* items =
        static_cast<Item*>(call.workspace(static_cast<std::size_t>(length_) * sizeof(Item), kCpu));
    if (items == nullptr) refuse("there is no memory to sort in");
    for (std::int64_t row = 0; row < outer_ * inner_; ++row) sort_row(row, items);
    call.free_workspace(items);
  }

 private:
  /// A key, then a position, which breaks ties.
  using Item = std::pair<std::uint64_t, std::int64_t>;

  void check_size(const DLTensor* tensor, std::int64_t per_row) const {
    if (tensor == nullptr || product(*tensor, 0, tensor->ndim) == outer_ * inner_ * per_row) return;
    refuse("its tensors' shapes do not agree");
  }

  void sort_row(std::int64_t row, Item* items) const {
    const std::int64_t from = row / inner_ * length_ * inner_ + row % inner_;
    const std::int64_t to = row / inner_ * room_ * inner_ + row % inner_;
    const std::uint64_t flip = job_.ascending ? 0 : UINT64_MAX;
    with_elements(*job_.data, [&](const auto* data) {
      for (std::int64_t at = 0; at < length_; ++at) {
        items[at] = {key_of(data[from + at * inner_]) ^ flip, at};
      }
    });
    std::int64_t sorted = room_;
    if (job_.counts != nullptr) {
      const auto* counts = reinterpret_cast<const std::int32_t*>(start_of(*job_.counts));
      sorted = std::clamp<std::int64_t>(counts[row], 0, length_);
    } else if (room_ < length_) {
      std::nth_element(items, items + room_, items + length_);
    }
    std::sort(items, items + sorted);
    if (job_.values != nullptr) write_values(items, from, to);
    if (job_.indices == nullptr) return;
    with_elements(*job_.indices, [&]<class T>(T* indices) {
      for (std::int64_t at = 0; at < room_; ++at) {
        indices[to + at * inner_] = static_cast<Wide<T>>(items[at].second);
      }
    });
  }

  void write_values(const Item* items, std::int64_t from, std::int64_t to) const {
    with_elements(*job_.values, [&]<class T>(T* values) {
      const auto* data = reinterpret_cast<const T*>(start_of(*job_.data));
      for (std::int64_t at = 0; at < room_; ++at) {
        values[to + at * inner_] = data[from + items[at].second * inner_];
      }
    });
  }

  const Sorting& job_;
  std::int64_t outer_;
  std::int64_t inner_;
  std::int64_t length_;
  std::int64_t room_;
};

}  // namespace

void tvm_sort(KernelCall& call, PackedArguments arguments) {
  Sorter({.data = tensor(arguments, 0),
          .values = tensor(arguments, 1),
          .axis = integer(arguments, 2),
          .ascending = integer(arguments, 3) != 0})
      .run(call);
}

void tvm_argsort(KernelCall& call, PackedArguments arguments) {
  Sorter({.data = tensor(arguments, 0),
          .indices = tensor(arguments, 1),
          .axis = integer(arguments, 2),
          .ascending = integer(arguments, 3) != 0})
      .run(call);
}

void tvm_argsort_nms(KernelCall& call, PackedArguments arguments) {
  Sorter({.data = tensor(arguments, 0),
          .indices = tensor(arguments, 2),
          .axis = integer(arguments, 3),
          .ascending = integer(arguments, 4) != 0,
          .counts = tensor(arguments, 1)})
      .run(call);
}

void tvm_topk(KernelCall& call, PackedArguments arguments) {
  const std::size_t scalars = arguments.values.size() == 7 ? 3 : 2;
  const std::string_view kind =
      static_cast<const char*>(argument(arguments, scalars + 2, kStringCode, kStringCode).pointer);
  if (scalars == 3 ? kind != "both" : kind != "values" && kind != "indices") {
    refuse("it cannot give '", kind, "' in ", scalars - 1, " outputs");
  }
  Sorter({.data = tensor(arguments, 0),
          .values = kind == "indices" ? nullptr : tensor(arguments, 1),
          .indices = kind == "values" ? nullptr : tensor(arguments, scalars - 1),
          .axis = integer(arguments, scalars + 1),
          .ascending = integer(arguments, scalars + 3) != 0,
          .wanted = integer(arguments, scalars)})
      .run(call);
}

}  // namespace opbridge
