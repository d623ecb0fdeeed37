#include "kernels/loader/elf.h"

#include <elf.h>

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

  [[nodiscard]] std::string_view text(const Elf64_Shdr& strings, std::uint64_t offset) const {
    const std::string_view all = slice(strings.sh_offset, strings.sh_size);
    const std::size_t end = all.find('\0', offset);
    if (end == std::string_view::npos) damaged();
    return all.substr(offset, end - offset);
  }

  [[noreturn]] void damaged() const {
    refuse(name_, ": the library is cut short or damaged. Build or copy it again.");
  }

 private:
  std::string_view image_;
  const std::string& name_;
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

void read_symbols(const Reader& reader, const Elf64_Shdr& section, const Elf64_Shdr& strings,
                  ElfInfo& info) {
  for (const Elf64_Sym& symbol : reader.table<Elf64_Sym>(section.sh_offset, section.sh_size)) {
    if (symbol.st_shndx == SHN_UNDEF || ELF64_ST_BIND(symbol.st_info) == STB_LOCAL) continue;
    const int type = ELF64_ST_TYPE(symbol.st_info);
    info.exports.emplace(reader.text(strings, symbol.st_name),
                         ElfSymbol{type == STT_FUNC || type == STT_GNU_IFUNC, symbol.st_size});
  }
}

void read_dynamic(const Reader& reader, const Elf64_Shdr& section, const Elf64_Shdr& strings,
                  ElfInfo& info) {
  for (const Elf64_Dyn& entry : reader.table<Elf64_Dyn>(section.sh_offset, section.sh_size)) {
    if (entry.d_tag != DT_RUNPATH && entry.d_tag != DT_RPATH && entry.d_tag != DT_NEEDED) continue;
    const std::string_view path = reader.text(strings, entry.d_un.d_val);
    info.uses_origin |= path.find("$ORIGIN") != std::string_view::npos ||
                        path.find("${ORIGIN}") != std::string_view::npos;
  }
}

}  // namespace

ElfInfo read_elf(std::string_view image, const std::string& name) {
  const Reader reader(image, name);
  const Elf64_Ehdr header = read_header(reader, image, name);
  for (const Elf64_Phdr& segment :
       reader.table<Elf64_Phdr>(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr))) {
    static_cast<void>(reader.slice(segment.p_offset, segment.p_filesz));
  }
  const auto sections =
      reader.table<Elf64_Shdr>(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  if (sections.empty()) refuse(name, ": its section table was removed. Use plain strip on it.");

  ElfInfo info;
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type != SHT_DYNSYM && section.sh_type != SHT_DYNAMIC) continue;
    if (section.sh_link >= sections.size()) reader.damaged();
    const auto read = section.sh_type == SHT_DYNSYM ? read_symbols : read_dynamic;
    read(reader, section, sections[section.sh_link], info);
  }
  return info;
}

}  // namespace opbridge
