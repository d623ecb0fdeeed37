#include "kernels/loader/x86_scan.h"

#include <gtest/gtest.h>

#include <sstream>

namespace opbridge {
namespace {

std::optional<int> level_of_hex(const std::string& text) {
  std::istringstream words(text);
  std::string code;
  for (unsigned byte = 0; words >> std::hex >> byte;) code += static_cast<char>(byte);
  return x86_level_of(code);
}

TEST(X86Scan, TellsEachLevel) {
  EXPECT_EQ(level_of_hex("f3 0f 1e fa  f3 0f 58 c1  f3 0f bc c7"), 1);  // endbr64, addss, tzcnt
  EXPECT_EQ(level_of_hex("66 0f 3a 0a c0 09"), 2);                      // roundss
  EXPECT_EQ(level_of_hex("f3 48 0f b8 c7"), 2);                         // popcnt
  EXPECT_EQ(level_of_hex("f3 0f bd c7"), 3);                            // lzcnt
  EXPECT_EQ(level_of_hex("c5 f8 77  c4 e3 7d 19 c0 62  c3"), 3);        // vzeroupper, vextractf128
  EXPECT_EQ(level_of_hex("c3  62 f1 7c 48 58 47 01  c3"), 4);           // vaddps zmm
}

TEST(X86Scan, NeverTakesAnOperandForAnInstruction) {
  for (const char* text :
       {"b8 62 62 62 62", "66 b8 62 62", "48 b8 62 62 62 62 62 62 62 62", "8b 84 24 62 62 62 62",
        "8b 04 25 62 62 62 62", "8b 05 62 62 62 62", "c7 45 62 62 62 62 62", "f6 c0 62",
        "f7 c0 62 62 62 62", "f7 d8", "0f 84 62 62 62 62", "0f c6 c0 62", "c2 62 62"}) {
    EXPECT_EQ(level_of_hex(text), 1) << text;
    EXPECT_EQ(level_of_hex(text + std::string(" c5 f8 77")), 3) << text;
  }
}

TEST(X86Scan, SaysNothingOfCodeThatAsksOrIsNoCode) {
  EXPECT_EQ(level_of_hex("c5 f8 77  0f a2"), std::nullopt);  // cpuid
  EXPECT_EQ(level_of_hex("c5 f8 77  06"), std::nullopt);
  EXPECT_EQ(level_of_hex("62 f1"), std::nullopt);
}

}  // namespace
}  // namespace opbridge
