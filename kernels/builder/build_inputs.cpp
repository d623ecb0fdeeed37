// A record is pairs of NUL-terminated words: a state, then a path. For
//
//     /src/f.cpp:  #include "k.h"          built with -I /inc, which holds k.h
//
// it has the digests of /src/f.cpp and /inc/k.h, and says that there is no /src/k.h.
#include "kernels/builder/build_inputs.h"

#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <map>

#include "kernels/base/digest.h"
#include "kernels/base/error.h"
#include "kernels/base/file.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAbsent = "-";
constexpr char kPresent = '+';

/// Also says where links lead, since GCC lists a system header by the far end of them.
std::string presence_of(const fs::path& path) {
  std::error_code absent;
  if (!fs::is_regular_file(path, absent)) return std::string(kAbsent);
  return kPresent + fs::canonical(path, absent).string();
}

std::optional<std::string> text_of(const fs::path& path) {
  try {
    return read_file(path);
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Unlike the time of the last write, moving a file into place sets it, and no program can.
std::pair<std::time_t, long> change_time(const fs::path& path) {
  struct stat status{};
  stat(path.c_str(), &status);
  return {status.st_ctim.tv_sec, status.st_ctim.tv_nsec};
}

/// A time that is still to come is from a file server's clock, and says nothing.
bool has_changed_since(const fs::path& path, std::pair<std::time_t, long> start) {
  const auto changed = change_time(path);
  return changed > start && changed.first <= std::max(std::time(nullptr), start.first) + 1;
}

/// The paths that #include and __has_include may have tried. Comments and #if only add to them.
class HeaderSearch {
 public:
  explicit HeaderSearch(std::set<fs::path> folders) : folders_(std::move(folders)) {}

  void read(const fs::path& file, std::string_view text) {
    constexpr std::string_view kWord = "include";
    for (std::size_t at = text.find(kWord); at != std::string::npos;
         at = text.find(kWord, at + 1)) {
      const std::string_view before = text.substr(0, text.find_last_not_of(" \t", at - 1) + 1);
      const bool is_question = before.ends_with("__has_");
      if (is_question || before.ends_with('#')) {
        read_name(file, text.substr(at + kWord.size()), is_question);
      }
    }
    files_.push_back(file);
  }

  [[nodiscard]] std::set<fs::path> places() && {
    // A name that came from a macro shows only in the path of the file that it found.
    for (const fs::path& file : files_) {
      for (const fs::path& folder : folders_) {
        const fs::path name = file.lexically_relative(folder);
        if (!name.empty() && *name.begin() != "..") names_.insert(name);
      }
    }
    for (const fs::path& folder : folders_) {
      for (const fs::path& name : names_) places_.insert(folder / name);
    }
    return std::move(places_);
  }

 private:
  void read_name(const fs::path& file, std::string_view rest, bool is_question) {
    rest = rest.substr(0, rest.find('\n'));
    if (rest.starts_with("_next")) rest.remove_prefix(5);
    rest.remove_prefix(std::min(rest.find_first_not_of(" \t("), rest.size()));
    if (!rest.starts_with('"') && !rest.starts_with('<')) {
      if (!is_question) folders_.insert(file.parent_path());
      return;
    }
    const fs::path name = rest.substr(1, rest.find_first_of({"\">\0", 3}, 1) - 1);
    names_.insert(name);
    if (rest.starts_with('"')) places_.insert(file.parent_path() / name);
    if (is_question) places_.insert("/usr/include" / name);
  }

  std::set<fs::path> folders_;
  std::vector<fs::path> files_;
  std::set<fs::path> names_;
  std::set<fs::path> places_;
};

std::string take_word(std::string_view& record) {
  std::string word(record.substr(0, record.find('\0')));
  record.remove_prefix(std::min(word.size() + 1, record.size()));
  return word;
}

}  // namespace

std::vector<fs::path> rule_inputs(const std::string& rule) {
  std::vector<std::string> words(1);
  for (std::size_t at = rule.find(':') + 1; at < rule.size(); ++at) {
    const char next = at + 1 < rule.size() ? rule[at + 1] : '\0';
    const bool is_special = next == ' ' || next == '\t' || next == '#';
    if ((rule[at] == '\\' && is_special) || (rule[at] == '$' && next == '$')) {
      words.back() += rule[++at];
    } else if (rule[at] == ' ' || rule[at] == '\n' || (rule[at] == '\\' && next == '\n')) {
      words.emplace_back();
    } else {
      words.back() += rule[at];
    }
  }
  std::vector<fs::path> paths;
  for (const std::string& word : words) {
    if (!word.empty()) paths.push_back(fs::absolute(word));
  }
  return paths;
}

std::optional<std::string> record_inputs(const std::set<fs::path>& files,
                                         std::set<fs::path> folders, const fs::path& start) {
  HeaderSearch search(std::move(folders));
  std::map<fs::path, std::string> states;
  for (const fs::path& file : files) {
    const std::optional<std::string> text = text_of(file);
    if (!text) return std::nullopt;
    search.read(file, *text);
    states.emplace(file, digest_of(*text));
  }
  for (const fs::path& place : std::move(search).places()) {
    states.try_emplace(place, presence_of(place));
  }
  const auto started = change_time(start);
  std::string record;
  for (const auto& [path, state] : states) {
    if (state != kAbsent && has_changed_since(path, started)) return std::nullopt;
    record += state + '\0' + path.string() + '\0';
  }
  return record;
}

bool inputs_are_unchanged(std::string_view record) {
  while (!record.empty()) {
    const std::string state = take_word(record);
    const std::string path = take_word(record);
    if (state == kAbsent || state.starts_with(kPresent)) {
      if (presence_of(path) != state) return false;
    } else if (const auto text = text_of(path); !text || digest_of(*text) != state) {
      return false;
    }
  }
  return true;
}

}  // namespace opbridge
