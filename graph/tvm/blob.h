// What TVM's export_library embeds beside the kernels: the graph, its weights, and any modules for
// other devices and runtimes.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/bundle/params.h"
#include "kernels/foreign/tvm/tvm_cuda.h"
#include "kernels/loader/shared_library.h"

namespace opbridge {

inline constexpr std::string_view kBlobSymbol = "__tvm_dev_mblob";

struct Blob {
  struct Record {
    /// Such as `_lib`, `const_loader` or `cuda`.
    std::string key;
    Source payload;
    /// Positions in `records`. They never form a cycle.
    std::vector<std::size_t> imports;
  };

  struct Factory {
    Source graph_json;
    std::vector<StoredTensor> params;
    std::string module_name;
  };

  /// The constants of a function that another compiler made.
  struct Constants {
    std::string symbol;
    std::vector<std::string> names;
  };

  /// A function that is left to BNNS or oneDNN.
  struct Region {
    std::string symbol;
    Source json;
  };

  std::vector<Record> records;
  std::vector<Region> regions;
  /// The first graph factory, under either of its names.
  std::optional<Factory> factory;
  std::vector<StoredTensor> constants;
  std::vector<Constants> constants_by_symbol;
  std::vector<TvmCudaCode> cuda;
};

/// Where the blob is in the library's file, if it has one.
[[nodiscard]] std::optional<LibraryImage::Gap> find_blob(const LibraryImage& image);

/// The payload of a `cuda` record.
[[nodiscard]] TvmCudaCode read_cuda_code(BinaryReader& reader);

/// A blob of just the regions and the constants, or nothing if there is no region.
[[nodiscard]] std::string copy_regions(const Blob& blob);

/// `source` starts with the blob's own size. Records carry no length, so a key that is not known is
/// refused by name.
[[nodiscard]] Blob read_blob(const Source& source);

}  // namespace opbridge
