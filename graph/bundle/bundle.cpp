#include "graph/bundle/bundle.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "graph/bundle/limits.h"
#include "kernels/base/digest.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

struct Listing {
  std::string name;
  std::uint64_t bytes;
  std::uint64_t checksum;
};

std::string module_section(std::size_t number) { return concat("module/", number); }

std::uint64_t checksum_of(const Source& source) {
  Xxh64 hash;
  source.for_each_chunk([&](std::string_view chunk) { hash.add(chunk); });
  return hash.value();
}

void verify(const Source& source, std::uint64_t checksum, const std::string& what) {
  if (checksum_of(source) == checksum) return;
  refuse(source.name(), ": at byte ", source.start(), ": ", what,
         " does not match its checksum. The bundle is damaged. Copy or save it again.");
}

/// `read` gives the checksum of what the file now holds.
template <class Read>
void refuse_change(const StoredSection& stored, const Read& read) {
  try {
    if (read() == stored.checksum) return;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a file that has shrunk has changed too.
  }
  refuse(stored.source.name(),
         ": the file has been overwritten since this graph was loaded from it, and the graph needs "
         "its constants again. Load it again from a copy of the old file.");
}

}  // namespace

void check_unchanged(const StoredSection& stored) {
  refuse_change(stored, [&] { return checksum_of(stored.source); });
}

std::string read_again(const StoredSection& stored) {
  std::string bytes;
  refuse_change(stored, [&] { return xxh64(bytes = stored.source.read_all()); });
  return bytes;
}

BinaryWriter& BundleWriter::section(std::string_view name) {
  return std::get<BinaryWriter>(sections_[std::string(name)]);
}

void BundleWriter::forward(std::string_view name, const StoredSection& stored) {
  sections_.insert_or_assign(std::string(name), stored);
}

void BundleWriter::add_module(std::size_t number, const LibraryImage& image) {
  BinaryWriter& writer = section(module_section(number));
  writer.number(image.gap().offset);
  writer.number(image.gap().size);
  for (const std::string_view piece : image.pieces()) writer.borrow(piece);
}

std::string BundleWriter::header() const {
  BinaryWriter writer;
  writer.copy(kBundleMagic);
  writer.number(kBundleVersion);
  writer.string(kind_);
  writer.number(sections_.size());
  for (const auto& [name, section] : sections_) {
    writer.string(name);
    if (const auto* stored = std::get_if<StoredSection>(&section)) {
      writer.number(stored->source.size());
      writer.number(stored->checksum);
      continue;
    }
    std::uint64_t bytes = 0;
    Xxh64 hash;
    for (const std::string_view piece : std::get<BinaryWriter>(section).pieces()) {
      bytes += piece.size();
      hash.add(piece);
    }
    writer.number(bytes);
    writer.number(hash.value());
  }
  writer.number(xxh64(writer.joined()));
  return writer.joined();
}

std::vector<std::string_view> BundleWriter::pieces(std::deque<std::string>& held) const {
  std::vector<std::string_view> pieces{held.emplace_back(header())};
  for (const auto& [name, section] : sections_) {
    if (const auto* stored = std::get_if<StoredSection>(&section)) {
      pieces.push_back(held.emplace_back(read_again(*stored)));
    } else {
      std::ranges::copy(std::get<BinaryWriter>(section).pieces(), std::back_inserter(pieces));
    }
  }
  return pieces;
}

std::string BundleWriter::bytes() const {
  std::deque<std::string> held;
  std::string bytes;
  for (const std::string_view piece : pieces(held)) bytes += piece;
  return bytes;
}

void BundleWriter::save(const std::filesystem::path& path) const {
  std::deque<std::string> held;
  replace_file(path, pieces(held));
}

Bundle::Bundle(const Source& source) : name_(source.name()) {
  BinaryReader reader(source);
  if (!source.starts_with(kBundleMagic)) reader.fail("it is not a bundle.");
  reader.skip(kBundleMagic.size(), "the header");
  if (const auto version = reader.number("the version"); version != kBundleVersion) {
    reader.fail("the bundle has format version ", version, ", and this opbridge reads version ",
                kBundleVersion, ". Upgrade opbridge.");
  }
  kind_ = reader.name("the bundle's kind");
  std::vector<Listing> listings;
  for (std::size_t left = reader.count(3 * sizeof(std::uint64_t), "the list of sections");
       left != 0; --left) {
    listings.push_back({reader.name("a section's name"), reader.number("a section's size"),
                        reader.number("a section's checksum")});
  }
  const Source header = source.slice(0, reader.position());
  verify(header, reader.number("the header's checksum"), "the header");

  for (const Listing& listing : listings) {
    const std::string what = "section " + in_quotes(listing.name);
    if (!sections_.emplace(listing.name, reader.skip(listing.bytes, what.c_str())).second) {
      reader.fail(what, " appears twice.");
    }
  }
  reader.expect_end();
  // Last, so that a file of the wrong length is refused before it is read through.
  for (const Listing& listing : listings) {
    verify(section(listing.name), listing.checksum, "section " + in_quotes(listing.name));
    checksums_[listing.name] = listing.checksum;
  }
}

StoredSection Bundle::stored(std::string_view name) const {
  return {section(name).without_descriptor(), checksums_.at(std::string(name))};
}

const Source& Bundle::section(std::string_view name) const {
  const auto found = sections_.find(name);
  if (found == sections_.end()) refuse(name_, ": the bundle has no section ", in_quotes(name), ".");
  return found->second;
}

std::unique_ptr<LibraryImage> Bundle::module(std::size_t number) const {
  BinaryReader reader(section(module_section(number)));
  const LibraryImage::Gap gap{reader.number("a module's gap"), reader.number("a module's gap")};
  if (gap.offset > reader.remaining() || gap.size > limits::kTensorBytes) {
    reader.fail("the gap in module ", number, " lies outside it.");
  }
  return LibraryImage::read(reader.skip(reader.remaining(), "a module"), gap);
}

}  // namespace opbridge
