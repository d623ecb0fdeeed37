// TVM's dictionary of named tensors: a params file, and the weights inside exports and bundles.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/bundle/binary.h"
#include "kernels/base/dtype.h"

namespace opbridge {

inline constexpr std::string_view kParamsMagic{"\xb7\x9c\x04\x05\x4f\x8d\xe5\xf7", 8};

/// A tensor whose data is still in its file, so that it can be read straight into place.
struct StoredTensor {
  std::string name;
  /// In TVM's codes.
  DLDataType dtype;
  std::vector<std::int64_t> shape;
  Source data;
};

/// Checks the whole dictionary and reads no tensor's data.
[[nodiscard]] std::vector<StoredTensor> read_params(const Source& source);

/// One tensor for each of `names`, which is how other formats embed them.
[[nodiscard]] std::vector<StoredTensor> read_tensors(BinaryReader& reader,
                                                     std::vector<std::string> names);

/// Compact data on the CPU, all of it borrowed.
struct NamedTensor {
  std::string_view name;
  DType dtype;
  std::span<const std::int64_t> shape;
  const void* data;
};

/// The writer borrows the tensors' data.
void write_params(std::span<const NamedTensor> tensors, BinaryWriter& writer);

}  // namespace opbridge
