#include "graph/tvm/blob.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/base/text.h"

namespace opbridge {
namespace {

constexpr std::size_t kWord = sizeof(std::uint64_t);

void expect_count(const BinaryReader& reader, std::uint64_t stated, std::size_t names) {
  if (stated == names) return;
  reader.fail("a record has ", names, " names but ", stated, " items. The library is damaged.");
}

std::vector<StoredTensor> read_factory_params(BinaryReader& reader) {
  const auto count = reader.number("the number of weights");
  std::vector<std::string> names = reader.names("the weights' names");
  expect_count(reader, count, names.size());
  return read_tensors(reader, std::move(names));
}

void read_graph_factory(BinaryReader& reader, Blob& blob) {
  Blob::Factory factory{reader.skip_string("the graph"), read_factory_params(reader),
                        reader.name("the module's name")};
  if (!blob.factory) blob.factory = std::move(factory);
}

void read_aot_factory(BinaryReader& reader, Blob& /*blob*/) {
  read_factory_params(reader);
  reader.skip_string("the module's name");
}

void read_constant_loader(BinaryReader& reader, Blob& blob) {
  std::vector<std::string> names = reader.names("the constants' names");
  expect_count(reader, reader.number("the number of constants"), names.size());
  for (StoredTensor& tensor : read_tensors(reader, std::move(names))) {
    blob.constants.push_back(std::move(tensor));
  }
  std::vector<std::string> symbols = reader.names("the constants' users");
  expect_count(reader, reader.number("the number of users"), symbols.size());
  for (std::string& symbol : symbols) {
    blob.constants_by_symbol.push_back({std::move(symbol), reader.names("a user's constants")});
  }
}

void read_cuda_module(BinaryReader& reader, Blob& blob) {
  blob.cuda.push_back(read_cuda_code(reader));
}

void read_json_module(BinaryReader& reader, Blob& blob) {
  blob.regions.push_back(
      {reader.name("an offloaded function's name"), reader.skip_string("an offloaded graph")});
  static_cast<void>(reader.names("an offloaded graph's constants"));
}

void read_nothing(BinaryReader& /*reader*/, Blob& /*blob*/) {}

struct RecordKind {
  std::string_view key;
  void (*read)(BinaryReader&, Blob&);
};

constexpr std::array<RecordKind, 10> kRecordKinds{{
    {"_lib", read_nothing},
    {"GraphExecutorFactory", read_graph_factory},
    {"GraphRuntimeFactory", read_graph_factory},
    {"AotExecutorFactory", read_aot_factory},
    {"const_loader", read_constant_loader},
    {"metadata", read_constant_loader},
    {"metadata_module", read_nothing},
    {"cuda", read_cuda_module},
    {"dnnl_json", read_json_module},
    {"bnns_json", read_json_module},
}};

std::vector<std::size_t> read_numbers(BinaryReader& reader) {
  std::vector<std::size_t> numbers(reader.count(kWord, "the import tree"));
  for (std::size_t& number : numbers) number = reader.number("the import tree");
  return numbers;
}

bool has_cycle(const std::vector<Blob::Record>& records) {
  std::vector<std::size_t> importers(records.size());
  for (const Blob::Record& record : records) {
    for (const std::size_t child : record.imports) ++importers[child];
  }
  std::vector<std::size_t> order;
  for (std::size_t at = 0; at < records.size(); ++at) {
    if (importers[at] == 0) order.push_back(at);
  }
  for (std::size_t at = 0; at < order.size(); ++at) {
    for (const std::size_t child : records[order[at]].imports) {
      if (--importers[child] == 0) order.push_back(child);
    }
  }
  return order.size() != records.size();
}

void read_import_tree(BinaryReader& reader, std::vector<Blob::Record>& records) {
  const std::vector<std::size_t> rows = read_numbers(reader);
  const std::vector<std::size_t> children = read_numbers(reader);
  if (rows.size() != records.size() + 1 || !std::ranges::is_sorted(rows) ||
      rows.back() != children.size() ||
      std::ranges::any_of(children, [&](std::size_t child) { return child >= records.size(); })) {
    reader.fail("the import tree does not fit the library's ", records.size(),
                " modules. The library is damaged.");
  }
  for (std::size_t at = 0; at < records.size(); ++at) {
    records[at].imports.assign(children.data() + rows[at], children.data() + rows[at + 1]);
  }
  if (has_cycle(records)) reader.fail("the import tree has a cycle. The library is damaged.");
}

}  // namespace

std::optional<LibraryImage::Gap> find_blob(const LibraryImage& image) {
  const auto found = image.elf().exports.find(kBlobSymbol);
  if (found == image.elf().exports.end()) return std::nullopt;
  const ElfSymbol& symbol = found->second;
  if (!symbol.offset) refuse(image.name(), ": its ", kBlobSymbol, " has no data. Export it again.");
  return LibraryImage::Gap{*symbol.offset, symbol.size};
}

TvmCudaCode read_cuda_code(BinaryReader& reader) {
  const std::size_t start = reader.position();
  if (const std::string format = reader.name("the CUDA format");
      format != "ptx" && format != "cubin") {
    reader.fail("its CUDA code is in the format ", in_quotes(format), ", not ptx or cubin.");
  }
  TvmCudaCode code;
  for (std::size_t left = reader.count(4 * kWord, "the CUDA functions"); left != 0; --left) {
    TvmCudaCode::Function& function = code.functions.emplace_back();
    function.name = reader.name("a CUDA function's key");
    reader.skip_string("a CUDA function's name");
    function.parameters.resize(reader.count(sizeof(DLDataType), "a CUDA function's types"));
    for (DLDataType& type : function.parameters) type = reader.number<DLDataType>("a type");
    function.tags = reader.names("a CUDA function's launch tags");
  }
  code.image_bytes = reader.skip_string("the CUDA image").size();
  code.record = reader.source().slice(start, reader.position() - start).read_all();
  return code;
}

std::string copy_regions(const Blob& blob) {
  if (blob.regions.empty()) return {};
  BinaryWriter records;
  std::size_t count = 0;
  for (const Blob::Record& record : blob.records) {
    const auto read = std::ranges::find(kRecordKinds, record.key, &RecordKind::key)->read;
    if (read != read_json_module && read != read_constant_loader) continue;
    records.string(record.key);
    records.copy(record.payload.read_all());
    ++count;
  }
  const std::string bytes = records.joined();
  BinaryWriter whole;
  whole.number(kWord + bytes.size());
  whole.number(count);
  whole.borrow(bytes);
  return whole.joined();
}

Blob read_blob(const Source& source) {
  BinaryReader reader(BinaryReader(source).skip_string("the embedded data"));
  Blob blob;
  for (std::size_t left = reader.count(kWord, "the list of modules"); left != 0; --left) {
    std::string key = reader.name("a module's kind");
    if (key == "_import_tree") {
      if (left != 1) reader.fail("the import tree is not the last record. The library is damaged.");
      read_import_tree(reader, blob.records);
      break;
    }
    const auto* kind = std::ranges::find(kRecordKinds, key, &RecordKind::key);
    if (kind == kRecordKinds.end()) {
      reader.fail("it holds a module of kind ", in_quotes(key),
                  ", which opbridge cannot run. Export the model for llvm, c or cuda.");
    }
    const std::size_t start = reader.position();
    kind->read(reader, blob);
    blob.records.push_back(
        {std::move(key), reader.source().slice(start, reader.position() - start), {}});
  }
  reader.expect_end();
  return blob;
}

}  // namespace opbridge
