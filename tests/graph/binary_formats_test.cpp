// Params, blobs and bundles.
#include <gmock/gmock.h>

#include "graph/bundle/bundle.h"
#include "graph/tvm/blob.h"
#include "tests/support/refusal.h"
#include "tests/support/tvm_files.h"

namespace opbridge {
namespace {

using ::testing::ElementsAre;
using testing::encoded;
using ::testing::HasSubstr;
using testing::refusal;
using testing::replaced;
using ::testing::StartsWith;
using Names = std::vector<std::string>;
using Numbers = std::vector<int>;

/// A uint8 tensor of one axis, as TVM lays it out.
std::string tensor_bytes(const std::string& data) {
  const std::string rank_and_dtype("\1\0\0\0\1\x08\1\0", 8);
  return encoded(0xDD5E40F096B4A13F, 0, 1) + rank_and_dtype + encoded(data.size(), data);
}

const std::string kParams =
    encoded(0xF7E58D4F05049CB7, 0, Names{"é:0", "w"}, 2) + tensor_bytes("abcde") + tensor_bytes("");

std::string factory_bytes(const char* key) {
  return encoded(key, "{}", 1, Names{"w"}) + tensor_bytes("abc") + encoded("default");
}

const std::string kRecords = factory_bytes("GraphExecutorFactory") +
                             encoded("const_loader", Names{"c"}, 1) + tensor_bytes("de") +
                             encoded(Names{"f"}, 1, Names{"c"}, "_lib");

std::string blob_with_tree(const Numbers& rows, const Numbers& children) {
  return encoded(encoded(4) + kRecords + encoded("_import_tree", rows, children));
}

std::string bundle_bytes() {
  BundleWriter writer("kind");
  writer.section("first").copy("one");
  writer.section("empty");
  return writer.bytes();
}

template <class Read>
std::string fault(const Read& read, const std::string& bytes) {
  return refusal([&] { return read(Source(bytes, "file")); });
}

Bundle read_bundle(const Source& source) { return Bundle(source); }

TEST(Params, AreReadAndWrittenInTvmsLayout) {
  const std::vector<StoredTensor> tensors = read_params(Source(kParams, ""));
  ASSERT_EQ(tensors.size(), 2);
  EXPECT_EQ(tensors[0].name, "é:0");
  EXPECT_EQ(tensors[0].data.read_all(), "abcde");
  EXPECT_THAT(tensors[1].shape, ElementsAre(0));

  BinaryWriter writer;
  write_params({{{"é:0", DType::kUInt8, tensors[0].shape, "abcde"},
                 {"w", DType::kUInt8, tensors[1].shape, nullptr}}},
               writer);
  EXPECT_EQ(writer.joined(), kParams);
}

TEST(Params, SayWhereTheyAreWrong) {
  const std::array<std::string, 3> faults[] = {
      {encoded(0, 2), encoded(0, 1ULL << 60), "at byte 16: the list of names has 115292150460"},
      {encoded("w", 2), encoded("w", 3), "it has 2 names but 3 tensors"},
      {encoded("w"), encoded("é:0"), "two tensors are named 'é:0'"},
      {encoded("w"), encoded(1ULL << 40), "is 1099511627776 bytes long"},
      {encoded(5, 5), encoded(6, 5), "tensor 'é:0' has 5 bytes, but uint8[6] takes 6"},
      {encoded(5, 5), encoded(-5, 5), "negative or past the limit"},
      {encoded(5, 5), encoded(1ULL << 40, 1ULL << 40), "needs 1099511627776 bytes"},
      {std::string("\1\0\0\0\1\x08", 6), "\xff\xff\xff\xff\1\x08", "has 4294967295 axes"},
      {"abcde", "abcdef", "tensor 'w' should start here"},
      {"\xb7\x9c", "PK", "it is not a params file"},
  };
  for (const auto& [from, to, message] : faults) {
    EXPECT_THAT(fault(read_params, replaced(kParams, from, to)), HasSubstr(message));
  }
  EXPECT_THAT(fault(read_params, kParams + "x"), HasSubstr("1 more bytes follow"));
}

TEST(Blob, GivesTheFactoryTheConstantsAndTheImports) {
  const std::string bytes = blob_with_tree({0, 1, 2, 2}, {1, 2});
  const Blob blob = read_blob(Source(bytes, ""));

  EXPECT_EQ(blob.factory->graph_json.read_all(), "{}");
  EXPECT_EQ(blob.factory->module_name, "default");
  EXPECT_EQ(blob.factory->params.at(0).data.read_all(), "abc");
  EXPECT_EQ(blob.constants.at(0).data.read_all(), "de");
  EXPECT_EQ(blob.constants_by_symbol.at(0).symbol, "f");
  EXPECT_THAT(blob.records.at(1).imports, ElementsAre(2));
}

TEST(Blob, KnowsTheOlderFactoryAndNeedsNoTree) {
  const std::string bytes = encoded(encoded(1) + factory_bytes("GraphRuntimeFactory"));
  EXPECT_EQ(read_blob(Source(bytes, "")).factory->params.at(0).name, "w");
}

TEST(Blob, RefusesABadTreeAndAnUnknownModule) {
  EXPECT_THAT(fault(read_blob, blob_with_tree({0, 1, 2, 3}, {1, 2, 1})), HasSubstr("a cycle"));
  EXPECT_THAT(fault(read_blob, blob_with_tree({0, 1, 2, 2}, {1, 3})), HasSubstr("does not fit"));
  EXPECT_THAT(fault(read_blob, blob_with_tree({0, 9, 2, 2}, {1, 2})), HasSubstr("does not fit"));
  EXPECT_THAT(fault(read_blob, blob_with_tree({}, {})), HasSubstr("does not fit"));
  EXPECT_THAT(fault(read_blob, encoded(encoded(1, "opencl", "cl"))),
              HasSubstr("a module of kind 'opencl'"));
}

TEST(Bundle, KeepsItsKindAndSections) {
  const std::string bytes = bundle_bytes();
  const Bundle bundle(Source(bytes, "file"));
  EXPECT_EQ(bundle.kind(), "kind");
  EXPECT_EQ(bundle.section("first").read_all(), "one");
  EXPECT_EQ(bundle.section("empty").size(), 0);
  EXPECT_THAT(refusal([&] { return bundle.section("x"); }), HasSubstr("no section 'x'"));
}

TEST(Bundle, NoticesAnyChangedByteAndALaterVersion) {
  for (std::size_t at = 0; at < bundle_bytes().size(); ++at) {
    std::string bytes = bundle_bytes();
    bytes[at] ^= 1;
    EXPECT_THAT(fault(read_bundle, bytes), StartsWith("file: at byte ")) << at;
  }
  EXPECT_THAT(fault(read_bundle, replaced(bundle_bytes(), encoded(1), encoded(2))),
              HasSubstr("format version 2, and this opbridge reads version 1"));
}

TEST(BinaryFormats, RefuseEveryTruncation) {
  const auto check = [](const auto& read, const std::string& bytes) {
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_THAT(fault(read, bytes.substr(0, size)), StartsWith("file: at byte ")) << size;
    }
  };
  check(read_params, kParams);
  check(read_bundle, bundle_bytes());
  check([](const Source& part) { return read_blob(Source(encoded(part.read_all()), "file")); },
        encoded(3) + kRecords);
}

}  // namespace
}  // namespace opbridge
