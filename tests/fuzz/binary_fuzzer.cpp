// Params, blobs, bundles and the tables of a shared library. No library is ever loaded.
#include <cstring>

#include "graph/bundle/bundle.h"
#include "graph/tvm/blob.h"
#include "graph/tvm/tvm_program.h"
#include "kernels/base/digest.h"
#include "kernels/loader/elf.h"
#include "tests/fuzz/attempt.h"

namespace opbridge {
namespace {

using testing::attempt;

void read_all(const std::vector<StoredTensor>& tensors) {
  for (const StoredTensor& tensor : tensors) static_cast<void>(tensor.data.read_all());
}

/// A mutation would never get past the checksums by itself.
std::string with_checksums_repaired(std::string_view original) {
  std::string bytes(original);
  const auto store = [&](std::size_t end, std::uint64_t sum) {
    std::memcpy(&bytes[end - sizeof(sum)], &sum, sizeof(sum));
  };
  BinaryReader reader(Source(original, "input"));
  reader.skip(2 * sizeof(std::uint64_t), "");
  reader.skip_string("");
  std::vector<std::pair<std::uint64_t, std::size_t>> sections;
  for (std::size_t left = reader.count(1, ""); left != 0; --left) {
    reader.skip_string("");
    const auto size = reader.number("");
    reader.skip(sizeof(std::uint64_t), "");
    sections.emplace_back(size, reader.position());
  }
  const std::size_t header = reader.skip(sizeof(std::uint64_t), "").start();
  for (const auto& [size, end] : sections) store(end, xxh64(reader.skip(size, "").read_all()));
  store(header + sizeof(std::uint64_t), xxh64(std::string_view(bytes).substr(0, header)));
  return bytes;
}

void read_bundle(std::string_view bytes) {
  const Bundle bundle(Source(bytes, "input"));
  attempt([&] { read_all(read_params(bundle.section(kWeightsSection))); });
  attempt([&] { return TvmProgram::Text::read(bundle); });
  attempt([&] { return find_blob(*bundle.module(0)); });
}

void fuzz(std::string_view bytes) {
  const Source source(bytes, "input");
  attempt([&] { read_all(read_params(source)); });
  attempt([&] {
    const Blob blob = read_blob(source);
    read_all(blob.constants);
    if (blob.factory) read_all(blob.factory->params);
  });
  attempt([&] { return Bundle(source); });
  if (bytes.starts_with(kBundleMagic))
    attempt([&] { read_bundle(with_checksums_repaired(bytes)); });
  attempt([&] { return read_elf(bytes, "input"); });
}

}  // namespace
}  // namespace opbridge

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {  // NOLINT(*-naming)
  opbridge::fuzz({data, size});
  return 0;
}
