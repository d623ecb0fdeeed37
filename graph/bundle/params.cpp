#include "graph/bundle/params.h"

#include <set>
#include <utility>

#include "graph/bundle/limits.h"
#include "graph/tvm/tvm_type.h"
#include "kernels/base/text.h"
#include "kernels/foreign/tvm/tvm_abi.h"

namespace opbridge {
namespace {

constexpr std::uint64_t kTensorMagic = 0xDD5E40F096B4A13F;

std::vector<std::int64_t> read_shape(BinaryReader& reader, std::uint32_t rank) {
  std::vector<std::int64_t> shape(rank);
  for (std::int64_t& extent : shape) extent = reader.number<std::int64_t>("a tensor's shape");
  return shape;
}

StoredTensor read_tensor(BinaryReader& reader, std::string name) {
  const std::string what = "tensor " + in_quotes(name);
  if (reader.number(what.c_str()) != kTensorMagic) {
    reader.fail(what, " should start here, but does not. The file is damaged.");
  }
  reader.skip(sizeof(std::uint64_t) + sizeof(DLDevice), what.c_str());
  const auto rank = reader.number<std::uint32_t>(what.c_str());
  if (rank > limits::kRank) {
    reader.fail(what, " has ", rank, " axes, and the limit is ", limits::kRank, ".");
  }
  const auto dtype = reader.number<DLDataType>(what.c_str());
  std::vector<std::int64_t> shape = read_shape(reader, rank);
  const auto stated = reader.number(what.c_str());
  // TVM leaves the lanes out of this count.
  const auto needed = checked_bytes(shape, (dtype.bits + 7U) / 8U);
  if (!needed || dtype.bits == 0) {
    reader.fail(what, " is ", tvm_dtype_name(dtype), "[", join(shape),
                "], which is negative or past the limit of ", limits::kTensorBytes, " bytes.");
  }
  if (stated != *needed) {
    reader.fail(what, " has ", stated, " bytes, but ", type_text(tvm_dtype_name(dtype), shape),
                " takes ", *needed, ". ",
                dtype.bits == 1 && stated == 0
                    ? "TVM 0.6 lost the data of bool tensors. Save it with a later TVM."
                    : "The file is damaged.");
  }
  return {std::move(name), dtype, std::move(shape), reader.skip(stated, what.c_str())};
}

}  // namespace

std::vector<StoredTensor> read_tensors(BinaryReader& reader, std::vector<std::string> names) {
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (!seen.insert(name).second) reader.fail("two tensors are named ", in_quotes(name), ".");
  }
  std::vector<StoredTensor> tensors;
  for (std::string& name : names) tensors.push_back(read_tensor(reader, std::move(name)));
  return tensors;
}

std::vector<StoredTensor> read_params(const Source& source) {
  BinaryReader reader(source);
  if (!source.starts_with(kParamsMagic)) {
    reader.fail("it is not a params file. Pass the bytes of TVM's save_param_dict.");
  }
  reader.skip(2 * sizeof(std::uint64_t), "the header");
  std::vector<std::string> names = reader.names("the list of names");
  if (const auto count = reader.number("the number of tensors"); count != names.size()) {
    reader.fail("it has ", names.size(), " names but ", count, " tensors. The file is damaged.");
  }
  std::vector<StoredTensor> tensors = read_tensors(reader, std::move(names));
  reader.expect_end();
  return tensors;
}

void write_params(std::span<const NamedTensor> tensors, BinaryWriter& writer) {
  writer.copy(kParamsMagic);
  writer.number(0);
  writer.number(tensors.size());
  for (const NamedTensor& tensor : tensors) writer.string(tensor.name);
  writer.number(tensors.size());
  for (const NamedTensor& tensor : tensors) {
    const auto bytes = checked_bytes(tensor.shape, size_of(tensor.dtype));
    if (!bytes || tensor.shape.size() > limits::kRank || tensor.name.size() > limits::kNameBytes) {
      refuse("tensor ", in_quotes(tensor.name), " passes the limits of a params file.");
    }
    writer.number(kTensorMagic);
    writer.number(0);
    writer.number<DLDevice>({kDLCPU, 0});
    writer.number<std::uint32_t>(static_cast<std::uint32_t>(tensor.shape.size()));
    writer.number<DLDataType>(tvm_dtype(tensor.dtype));
    for (const std::int64_t extent : tensor.shape) writer.number<std::int64_t>(extent);
    writer.number(*bytes);
    writer.borrow({static_cast<const char*>(tensor.data), *bytes});
  }
}

}  // namespace opbridge
