#include "kernels/builder/command.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <sstream>

namespace opbridge {
namespace {

namespace fs = std::filesystem;

constexpr int kMostNestedFiles = 8;

void unfold(const std::string& word, int depth, Command& words) {
  words.push_back(word);
  if (word.starts_with('@') && depth < kMostNestedFiles) {
    std::ifstream file(word.substr(1));
    for (std::string inner; file >> std::quoted(inner);) unfold(inner, depth + 1, words);
  } else if (word.starts_with('-') && word.find_first_of(",=") != std::string::npos) {
    for (const std::string& part : split_at(word, ",=")) unfold(part, depth, words);
  }
}

/// Both lists are of folders. In a variable, an empty one is the working directory.
std::set<fs::path> folders_in(const Command& command, std::initializer_list<const char*> options,
                              std::initializer_list<const char*> variables) {
  const Command words = unfolded(command);
  std::set<fs::path> folders;
  for (const char* option : options) {
    for (const std::string& folder : values_of(words, option)) folders.insert(fs::absolute(folder));
  }
  for (const char* variable : variables) {
    const char* value = std::getenv(variable);
    if (value == nullptr || *value == '\0') continue;
    std::istringstream list(value + std::string(":"));
    for (std::string folder; std::getline(list, folder, ':');) {
      folders.insert(fs::absolute(folder.empty() ? "." : folder));
    }
  }
  return folders;
}

}  // namespace

Command split_at(std::string_view text, std::string_view separators) {
  Command parts;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::size_t end = std::min(text.find_first_of(separators, at), text.size());
    if (end != at) parts.emplace_back(text.substr(at, end - at));
    at = end;
  }
  return parts;
}

Command unfolded(const Command& command) {
  Command words;
  for (const std::string& word : command) unfold(word, 0, words);
  return words;
}

Command values_of(const Command& words, std::string_view option) {
  Command values;
  for (std::size_t at = 0; at < words.size(); ++at) {
    if (!words[at].starts_with(option)) continue;
    const bool is_apart = words[at] == option && at + 1 < words.size();
    values.push_back(is_apart ? words[at + 1] : words[at].substr(option.size()));
  }
  std::erase(values, "");
  return values;
}

std::set<fs::path> header_folders(const Command& command) {
  std::set<fs::path> folders = folders_in(
      command, {"-I", "-iquote", "-isystem", "-idirafter", "--include-directory", "--include-path"},
      {"CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"});
  folders.insert("/usr/local/include");
  for (const char* option : {"-include", "-imacros"}) {
    for (const std::string& file : values_of(command, option)) {
      if (!file.starts_with('/')) folders.insert(fs::current_path());
    }
  }
  return folders;
}

std::set<fs::path> library_folders(const Command& command) {
  return folders_in(command, {"-L", "--library-path"}, {"LIBRARY_PATH"});
}

}  // namespace opbridge
