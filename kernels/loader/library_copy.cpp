#include "kernels/loader/library_copy.h"

#include <algorithm>
#include <array>

namespace opbridge {
namespace {

/// A tag that the dynamic linker passes over.
constexpr Elf64_Sxword kIgnoredTag = DT_CHECKSUM;

/// A multiple of every system's page size.
constexpr std::size_t kSegmentAlignment = std::size_t{1} << 16;

std::size_t segment_start_after(std::size_t end) {
  return (end + kSegmentAlignment - 1) / kSegmentAlignment * kSegmentAlignment;
}

}  // namespace

std::string with_origin(std::string path, const std::string& folder) {
  for (const std::string_view name : {"${ORIGIN}", "$ORIGIN"}) {
    for (std::size_t at = path.find(name); at != std::string::npos;
         at = path.find(name, at + folder.size())) {
      path.replace(at, name.size(), folder);
    }
  }
  return path;
}

LibraryCopy::LibraryCopy(const LibraryImage& image) : image_(image), file_(image.copy_to_file()) {}

template <class Record, class Change>
void LibraryCopy::edit(std::size_t offset, const Change& change) {
  Record record{};
  file_.read_at(offset, &record, sizeof(record));
  change(record);
  file_.write_at(offset, {reinterpret_cast<const char*>(&record), sizeof(record)});
}

template <class Change>
void LibraryCopy::edit_dynamic_entries(const Change& change) {
  const ElfSection& table = image_.elf().dynamic;
  for (std::size_t at = 0; at + sizeof(Elf64_Dyn) <= table.size; at += sizeof(Elf64_Dyn)) {
    edit<Elf64_Dyn>(table.offset + at, change);
  }
}

void LibraryCopy::redirect(const Redirections& redirections) {
  // The dynamic linker does not search for a local symbol, or relocate an absolute one.
  for (const Redirections::Import& import : redirections.imports) {
    edit<Elf64_Sym>(import.symbol.record_offset, [&](Elf64_Sym& symbol) {
      symbol.st_info = ELF64_ST_INFO(STB_LOCAL, STT_FUNC);
      symbol.st_shndx = SHN_ABS;
      symbol.st_value = reinterpret_cast<Elf64_Addr>(import.address);
    });
  }
  for (const ElfNeed& library : redirections.dropped_libraries) {
    edit<Elf64_Dyn>(library.record_offset, [](Elf64_Dyn& entry) { entry.d_tag = kIgnoredTag; });
  }
}

void LibraryCopy::unshare(const ElfNeed& variable) {
  edit<Elf64_Sym>(variable.record_offset, [](Elf64_Sym& symbol) {
    symbol.st_info = ELF64_ST_INFO(STB_WEAK, ELF64_ST_TYPE(symbol.st_info));
  });
}

// The paths grow, so the table of strings moves to a new segment, with the new ones at its end.
void LibraryCopy::set_origin(const std::string& folder) {
  std::string strings(image_.bytes(image_.elf().dynamic_strings));
  for (const ElfNeed& path : image_.elf().origin_paths) {
    edit<Elf64_Dyn>(path.record_offset,
                    [&](Elf64_Dyn& entry) { entry.d_un.d_val = strings.size(); });
    strings += with_origin(path.name, folder) + '\0';
  }
  const Elf64_Addr address = append_segment(strings);
  edit_dynamic_entries([&](Elf64_Dyn& entry) {
    if (entry.d_tag == DT_STRTAB) entry.d_un.d_ptr = address;
    if (entry.d_tag == DT_STRSZ) entry.d_un.d_val = strings.size();
  });
}

// The table of segments has no room for one more, so it moves too, to the start of the new one.
Elf64_Addr LibraryCopy::append_segment(const std::string& bytes) {
  Elf64_Ehdr header{};
  file_.read_at(0, &header, sizeof(header));
  std::vector<Elf64_Phdr> segments(header.e_phnum);
  file_.read_at(header.e_phoff, segments.data(), segments.size() * sizeof(Elf64_Phdr));
  Elf64_Addr end = 0;
  for (const Elf64_Phdr& segment : segments) end = std::max(end, segment.p_vaddr + segment.p_memsz);

  const Elf64_Off offset = segment_start_after(file_.size());
  const Elf64_Addr address = segment_start_after(end);
  const std::size_t table = (segments.size() + 1) * sizeof(Elf64_Phdr);
  const std::size_t size = table + bytes.size();
  segments.push_back({PT_LOAD, PF_R, offset, address, address, size, size, kSegmentAlignment});
  for (Elf64_Phdr& segment : segments) {
    if (segment.p_type != PT_PHDR) continue;
    segment = {PT_PHDR, PF_R, offset, address, address, table, table, segment.p_align};
  }
  file_.write_at(offset, {reinterpret_cast<const char*>(segments.data()), table});
  file_.write_at(offset + table, bytes);
  edit<Elf64_Ehdr>(0, [&](Elf64_Ehdr& changed) {
    changed.e_phoff = offset;
    ++changed.e_phnum;
  });
  return address + table;
}

void LibraryCopy::hollow_out() {
  static constexpr std::array kKept{DT_NULL,   DT_NEEDED, DT_RPATH, DT_RUNPATH,
                                    DT_STRTAB, DT_STRSZ,  DT_SYMTAB};
  edit_dynamic_entries([](Elf64_Dyn& entry) {
    if (std::ranges::count(kKept, entry.d_tag) == 0) entry.d_tag = kIgnoredTag;
  });
}

}  // namespace opbridge
