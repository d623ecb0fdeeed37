// An instruction is prefixes, an opcode, and operands whose length the opcode decides. The level
// shows in how it starts:
//
//     f3 0f 58 c1          addss           1: an opcode in map 0 or 1, with a few exceptions
//     66 0f 38 40 c1       pmulld          2: map 2 (0f 38) or 3 (0f 3a)
//     c5 fc 58 c1          vaddps ymm      3: a VEX prefix (c4 or c5), which names the map
//     62 f1 7c 48 58 c1    vaddps zmm      4: an EVEX prefix (62)
#include "kernels/loader/x86_scan.h"

#include <algorithm>

namespace opbridge {
namespace {

// What follows each opcode, 16 to a row:
//   .  nothing     m  an address (ModRM)      b, w, d, e, o  1, 2, 4, 3 and 8 bytes
//   z  4 bytes, or 2 after the prefix 66      v  as z, or 8 after REX.W
//   B, Z  an address, then as b and z         g, G  as B and Z for `test`, and otherwise as m
//   p  it is a prefix                         x  it is not an opcode
constexpr std::string_view kMap0 =
    "mmmmbzxxmmmmbzxx"
    "mmmmbzxxmmmmbzxx"
    "mmmmbzpxmmmmbzpx"
    "mmmmbzpxmmmmbzpx"
    "pppppppppppppppp"
    "................"
    "xxxmppppzZbB...."
    "bbbbbbbbbbbbbbbb"
    "BZxBmmmmmmmmmmmm"
    "..........x....."
    "oooo....bz......"
    "bbbbbbbbvvvvvvvv"
    "BBw.xxBZe.w..bx."
    "mmmmxxx.mmmmmmmm"
    "bbbbbbbbddxb...."
    "p.pp..gG......mm";
constexpr std::string_view kMap1 =
    "mmmmx.....x.xm.B"
    "mmmmmmmmmmmmmmmm"
    "mmmmxxxxmmmmmmmm"
    "......x.xxxxxxxx"
    "mmmmmmmmmmmmmmmm"
    "mmmmmmmmmmmmmmmm"
    "mmmmmmmmmmmmmmmm"
    "BBBBmmm.mmmmmmmm"
    "dddddddddddddddd"
    "mmmmmmmmmmmmmmmm"
    "...mBmxx...mBmmm"
    "mmmmmmmmmmBmmmmm"
    "mmBmBBBm........"
    "mmmmmmmmmmmmmmmm"
    "mmmmmmmmmmmmmmmm"
    "mmmmmmmmmmmmmmmm";
static_assert(kMap0.size() == 256 && kMap1.size() == 256);

class Instruction {
 public:
  /// Reads the one at the start of `code`.
  explicit Instruction(std::string_view code) : code_(code) {
    read_prefixes();
    read_opcode();
    skip_operands();
  }

  [[nodiscard]] std::size_t size() const { return at_; }
  [[nodiscard]] bool is_valid() const { return form() != 'x' && at_ <= code_.size(); }
  [[nodiscard]] bool is_cpuid() const { return map_ == 1 && opcode_ == 0xa2; }
  [[nodiscard]] int level() const { return vector_level_ != 0 ? vector_level_ : legacy_level(); }

 private:
  [[nodiscard]] unsigned peek() const {
    return at_ < code_.size() ? static_cast<unsigned char>(code_[at_]) : 0;
  }

  unsigned take() {
    const unsigned byte = peek();
    ++at_;
    return byte;
  }

  void read_prefixes() {
    while (kMap0[peek()] == 'p') {
      const unsigned prefix = take();
      is_short_ |= prefix == 0x66;
      has_short_address_ |= prefix == 0x67;
      is_wide_ = (prefix & 0xf8) == 0x48;
      if (prefix == 0xf2 || prefix == 0xf3) repeat_ = prefix;
    }
  }

  void read_opcode() {
    opcode_ = take();
    if (opcode_ == 0x0f) {
      map_ = peek() == 0x38 ? 2 : peek() == 0x3a ? 3 : 1;
      at_ += map_ == 1 ? 0 : 1;
    } else if (opcode_ == 0xc5 || opcode_ == 0xc4 || opcode_ == 0x62) {
      map_ = opcode_ == 0xc5 ? 1 : peek() & 7;
      at_ += opcode_ == 0xc5 ? 1 : opcode_ == 0xc4 ? 2 : 3;
      vector_level_ = opcode_ == 0x62 ? 4 : 3;
    } else {
      return;
    }
    opcode_ = take();
  }

  [[nodiscard]] char form() const {
    return map_ == 0 ? kMap0[opcode_] : map_ == 1 ? kMap1[opcode_] : map_ == 3 ? 'B' : 'm';
  }

  void skip_operands() {
    char kind = form();
    const bool is_test = (peek() >> 3 & 7) < 2;
    if (kind == 'g' || kind == 'G') kind = !is_test ? 'm' : kind == 'g' ? 'B' : 'Z';
    if (kind == 'm' || kind == 'B' || kind == 'Z') skip_address();
    at_ += constant_size(kind);
  }

  void skip_address() {
    const unsigned byte = take();
    const unsigned mode = byte >> 6;
    if (mode == 3) return;
    const unsigned base = (byte & 7) == 4 ? take() & 7 : byte & 7;
    at_ += mode == 1 ? 1 : mode == 2 || base == 5 ? 4 : 0;
  }

  [[nodiscard]] std::size_t constant_size(char kind) const {
    const std::size_t usual = is_short_ && !is_wide_ ? 2 : 4;
    // clang-format off
    switch (kind) {
      case 'b': case 'B': return 1;
      case 'w': return 2;
      case 'e': return 3;
      case 'd': return 4;
      case 'z': case 'Z': return usual;
      case 'v': return is_wide_ ? 8 : usual;
      case 'o': return has_short_address_ ? 4 : 8;
      default: return 0;
    }
    // clang-format on
  }

  [[nodiscard]] int legacy_level() const {
    const bool is_movbe = map_ == 2 && (opcode_ == 0xf0 || opcode_ == 0xf1) && repeat_ != 0xf2;
    const bool is_lzcnt = map_ == 1 && opcode_ == 0xbd && repeat_ == 0xf3;
    if (is_movbe || is_lzcnt) return 3;
    if (map_ != 1) return map_ == 0 ? 1 : 2;
    const bool is_sse3 = opcode_ == 0x7c || opcode_ == 0x7d || opcode_ == 0xd0 || opcode_ == 0xf0 ||
                         (repeat_ != 0 && (opcode_ == 0x12 || opcode_ == 0x16));
    const bool is_popcnt = opcode_ == 0xb8;
    return is_sse3 || is_popcnt ? 2 : 1;
  }

  std::string_view code_;
  std::size_t at_ = 0;
  bool is_short_ = false;
  bool is_wide_ = false;
  bool has_short_address_ = false;
  unsigned repeat_ = 0;
  unsigned map_ = 0;
  unsigned opcode_ = 0;
  int vector_level_ = 0;
};

}  // namespace

std::optional<int> x86_level_of(std::string_view code) {
  int level = 1;
  while (!code.empty()) {
    const Instruction instruction(code);
    if (!instruction.is_valid() || instruction.is_cpuid()) return std::nullopt;
    level = std::max(level, instruction.level());
    code.remove_prefix(instruction.size());
  }
  return level;
}

}  // namespace opbridge
