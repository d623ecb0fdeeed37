// Reads x86-64 machine code just closely enough to tell which processors can run it.
#pragma once

#include <optional>
#include <string_view>

namespace opbridge {

/// The x86-64 level, 1 to 4, of the most demanding instruction. Empty if that says nothing about
/// what will run: the code asks the processor what it has, or there is data among the instructions.
[[nodiscard]] std::optional<int> x86_level_of(std::string_view code);

}  // namespace opbridge
