#include "kernels/loader/elf.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

#if defined(__x86_64__)
constexpr int kMachine = EM_X86_64;
#elif defined(__aarch64__)
constexpr int kMachine = EM_AARCH64;
#else
#error "Add this processor's ELF machine number."
#endif

class Reader {
 public:
  Reader(std::string_view image, const std::string& name) : image_(image), name_(name) {}

  [[nodiscard]] std::string_view slice(std::uint64_t offset, std::uint64_t size) const {
    if (offset > image_.size() || size > image_.size() - offset) damaged();
    return image_.substr(offset, size);
  }

  template <class Record>
  [[nodiscard]] std::vector<Record> table(std::uint64_t offset, std::uint64_t bytes) const {
    const std::string_view source = slice(offset, bytes);
    std::vector<Record> records(source.size() / sizeof(Record));
    if (!records.empty())
      std::memcpy(records.data(), source.data(), records.size() * sizeof(Record));
    return records;
  }

  [[nodiscard]] std::string_view text(const Elf64_Shdr& strings, std::uint64_t offset) {
    const std::string_view all = slice(strings.sh_offset, strings.sh_size);
    const std::size_t end = all.find('\0', offset);
    if (end == std::string_view::npos) damaged();
    // Names may share their ends, but a file whose names overlap this much is not from a linker.
    text_bytes_ += end - offset;
    if (text_bytes_ > 8 * image_.size()) damaged();
    return all.substr(offset, end - offset);
  }

  [[noreturn]] void damaged() const {
    refuse(name_, ": the library is cut short or damaged. Build or copy it again.");
  }

 private:
  std::string_view image_;
  const std::string& name_;
  std::size_t text_bytes_ = 0;
};

Elf64_Ehdr read_header(const Reader& reader, std::string_view image, const std::string& name) {
  if (!image.starts_with(ELFMAG)) {
    refuse(name, ": it is not a shared library. Pass a compiled module; load_source builds one.");
  }
  const Elf64_Ehdr header = reader.table<Elf64_Ehdr>(0, sizeof(Elf64_Ehdr)).front();
  if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != kMachine) {
    refuse(name, ": it was built for another processor (ELF machine ", header.e_machine,
           "; this is ", kMachine, "). Build it for this one.");
  }
  if (header.e_type != ET_DYN) {
    refuse(name, ": it is an object file or a program, not a shared library. Link with -shared.");
  }
  return header;
}

using Sections = std::vector<Elf64_Shdr>;

std::optional<std::size_t> offset_of(const Reader& reader, const Elf64_Sym& symbol,
                                     const Sections& sections) {
  if (symbol.st_shndx >= sections.size()) return std::nullopt;
  const Elf64_Shdr& home = sections[symbol.st_shndx];
  const std::uint64_t inside = symbol.st_value - home.sh_addr;
  if (home.sh_type != SHT_PROGBITS || inside > home.sh_size ||
      symbol.st_size > home.sh_size - inside) {
    return std::nullopt;
  }
  static_cast<void>(reader.slice(home.sh_offset, home.sh_size));
  return home.sh_offset + inside;
}

void read_symbols(Reader& reader, const Elf64_Shdr& section, const Sections& sections,
                  ElfInfo& info) {
  const auto symbols = reader.table<Elf64_Sym>(section.sh_offset, section.sh_size);
  for (std::size_t at = 0; at < symbols.size(); ++at) {
    const Elf64_Sym& symbol = symbols[at];
    if (ELF64_ST_BIND(symbol.st_info) == STB_LOCAL) continue;
    std::string name(reader.text(sections[section.sh_link], symbol.st_name));
    if (symbol.st_shndx == SHN_UNDEF) {
      info.imports.push_back({std::move(name), section.sh_offset + at * sizeof(symbol)});
      continue;
    }
    if (ELF64_ST_BIND(symbol.st_info) == STB_GNU_UNIQUE) {
      info.unique_variables.push_back({name, section.sh_offset + at * sizeof(symbol)});
    }
    const int type = ELF64_ST_TYPE(symbol.st_info);
    info.exports.emplace(std::move(name),
                         ElfSymbol{type == STT_FUNC || type == STT_GNU_IFUNC, symbol.st_size,
                                   offset_of(reader, symbol, sections)});
  }
}

ElfSection place_of(const Reader& reader, const Elf64_Shdr& section, std::string_view name = {}) {
  return {std::string(name), section.sh_offset,
          reader.slice(section.sh_offset, section.sh_size).size(),
          (section.sh_flags & SHF_EXECINSTR) != 0};
}

void read_dynamic(Reader& reader, const Elf64_Shdr& section, const Sections& sections,
                  ElfInfo& info) {
  info.dynamic = place_of(reader, section);
  info.dynamic_strings = place_of(reader, sections[section.sh_link]);
  const auto entries = reader.table<Elf64_Dyn>(section.sh_offset, section.sh_size);
  for (std::size_t at = 0; at < entries.size(); ++at) {
    const Elf64_Dyn& entry = entries[at];
    if (entry.d_tag != DT_RUNPATH && entry.d_tag != DT_RPATH && entry.d_tag != DT_NEEDED) continue;
    const std::string_view path = reader.text(sections[section.sh_link], entry.d_un.d_val);
    const ElfNeed need{std::string(path), section.sh_offset + at * sizeof(entry)};
    if (entry.d_tag == DT_NEEDED) {
      info.libraries.push_back(need);
    } else {
      info.search_path = path;
    }
    if (path.find("$ORIGIN") != std::string_view::npos ||
        path.find("${ORIGIN}") != std::string_view::npos) {
      info.origin_paths.push_back(need);
    }
  }
}

void list_sections(Reader& reader, const Sections& sections, std::size_t names, ElfInfo& info) {
  const bool has_names = names != SHN_UNDEF && names < sections.size();
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type != SHT_PROGBITS) continue;
    info.sections.push_back(
        place_of(reader, section, has_names ? reader.text(sections[names], section.sh_name) : ""));
  }
}

}  // namespace

const ElfSection* ElfInfo::section(std::string_view name) const {
  const auto found = std::ranges::find(sections, name, &ElfSection::name);
  return found == sections.end() ? nullptr : &*found;
}

ElfInfo read_elf(std::string_view image, const std::string& name) {
  Reader reader(image, name);
  const Elf64_Ehdr header = read_header(reader, image, name);
  for (const Elf64_Phdr& segment :
       reader.table<Elf64_Phdr>(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr))) {
    static_cast<void>(reader.slice(segment.p_offset, segment.p_filesz));
  }
  const auto sections =
      reader.table<Elf64_Shdr>(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  if (sections.empty()) refuse(name, ": its section table was removed. Use plain strip on it.");

  ElfInfo info;
  list_sections(reader, sections, header.e_shstrndx, info);
  for (const Elf64_Word type : {SHT_DYNSYM, SHT_DYNAMIC}) {
    const auto section = std::ranges::find(sections, type, &Elf64_Shdr::sh_type);
    if (section == sections.end()) continue;
    if (section->sh_link >= sections.size()) reader.damaged();
    (type == SHT_DYNSYM ? read_symbols : read_dynamic)(reader, *section, sections, info);
  }
  return info;
}

}  // namespace opbridge
