// Writes a module's manifest from the records that its export statements left. Not for direct use.
#pragma once

#include <opbridge/abi.h>

#include <cstdio>
#include <cstdlib>

#if __has_attribute(retain) && !defined(__CUDACC__)
#define OPBRIDGE_EXPORT_SECTION __attribute__((used, retain, section("opbridge_exports")))
#else
#define OPBRIDGE_EXPORT_SECTION __attribute__((used, section("opbridge_exports")))
#endif

namespace opbridge::manifest_detail {

// The records are shared by all targets, so they stand outside the target's namespace.
struct ArgumentRecord {
  const char* kind;
  DLDataType dtype = {};
  int rank = 0;
  bool strided = false;
  bool optional = false;
  bool list = false;
};

struct VariantRecord {
  OpbridgeKernel kernel;
  const ArgumentRecord* arguments;
  int argument_count;
};

struct ExportRecord {
  const char* name;
  const char* signature;
  const char* device;
  int cpu_level;
  const VariantRecord* variants;
  int variant_count;
};

}  // namespace opbridge::manifest_detail

// A source that is compiled again for a higher CPU level leaves this part to its baseline build.
#ifndef OPBRIDGE_EXTRA_CPU_LEVEL

#include <opbridge/detail/cpu_needs.h>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names.
extern "C" __attribute__((weak, visibility("hidden")))
const opbridge::manifest_detail::ExportRecord* const __start_opbridge_exports[];
extern "C" __attribute__((weak, visibility("hidden")))
const opbridge::manifest_detail::ExportRecord* const __stop_opbridge_exports[];
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace opbridge::manifest_detail {

// Hidden, or a rebuilt module would share the text of the one that it replaces.
class __attribute__((visibility("hidden"))) ManifestWriter {
 public:
  [[gnu::cold]] static const char* text() {
    static const ManifestWriter writer;
    return writer.text_;
  }

  ManifestWriter(const ManifestWriter&) = delete;
  ManifestWriter& operator=(const ManifestWriter&) = delete;

 private:
  [[gnu::cold]] ManifestWriter() : out_(open_memstream(&text_, &size_)) {
    if (out_ == nullptr) return;
    std::fprintf(out_, R"({"abi_major":%d,"abi_minor":%d,"ops":[)", OPBRIDGE_ABI_MAJOR,
                 OPBRIDGE_ABI_MINOR);
    for (const auto* link = __start_opbridge_exports; link != __stop_opbridge_exports; ++link) {
      std::fputs(link == __start_opbridge_exports ? "" : ",", out_);
      write(**link);
    }
    std::fputs("]}", out_);
    std::fclose(out_);
  }
  ~ManifestWriter() { std::free(text_); }

  [[gnu::cold]] void write(const ExportRecord& op) {
    std::fprintf(out_, R"({"name":"%s","signature":")", op.name);
    for (const char* at = op.signature; *at != '\0'; ++at) {
      const auto byte = static_cast<unsigned char>(*at);
      std::fprintf(out_, byte < ' ' || byte == '"' || byte == '\\' ? "\\u%04x" : "%c", byte);
    }
    std::fputs(R"(","variants":[)", out_);
    for (int index = 0; index < op.variant_count; ++index) {
      std::fprintf(out_, R"(%s{"entry":%d,"device":"%s","cpu_level":%d,"arguments":[)",
                   index == 0 ? "" : ",", next_entry_++, op.device, op.cpu_level);
      write(op.variants[index]);
      std::fputs("]}", out_);
    }
    std::fputs("]}", out_);
  }

  [[gnu::cold]] void write(const VariantRecord& variant) {
    for (int index = 0; index < variant.argument_count; ++index) {
      const ArgumentRecord& argument = variant.arguments[index];
      std::fprintf(out_,
                   R"(%s{"kind":"%s","dtype":[%d,%d],"rank":%d,"optional":%s,"strided":%s,)"
                   R"("list":%s})",
                   index == 0 ? "" : ",", argument.kind, argument.dtype.code, argument.dtype.bits,
                   argument.rank, argument.optional ? "true" : "false",
                   argument.strided ? "true" : "false", argument.list ? "true" : "false");
    }
  }

  char* text_ = nullptr;
  size_t size_ = 0;
  int next_entry_ = 0;
  std::FILE* out_;
};

}  // namespace opbridge::manifest_detail

extern "C" __attribute__((used, cold)) inline const char* opbridge_manifest() {
  return opbridge::manifest_detail::ManifestWriter::text();
}

extern "C" __attribute__((used, cold)) inline OpbridgeKernel opbridge_entry(int entry) {
  for (const auto* link = __start_opbridge_exports; link != __stop_opbridge_exports; ++link) {
    if (entry >= 0 && entry < (*link)->variant_count) return (*link)->variants[entry].kernel;
    entry -= (*link)->variant_count;
  }
  return nullptr;
}

#endif
