// Relay's layouts, which say how a tensor's axes are stored.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graph/tvm/relay/builder.h"

namespace opbridge::relay {

/// A capital letter names an axis. A number and a small letter split a block off that axis, which
/// is padded to a whole number of blocks. The plain form has the unsplit axes in ATen's order.
///
///     layout      plain             stored
///     NHWC        [1, 20, 5, 5]     [1, 5, 5, 20]
///     NCHW8c      [1, 20, 5, 5]     [1, 3, 5, 5, 8], whose plain form is [1, 24, 5, 5]
class Layout {
 public:
  /// Reads the attribute, which must have exactly the capitals of `plain`.
  Layout(Builder& builder, std::string_view attribute, std::string_view plain,
         std::string_view unset);

  [[nodiscard]] const std::string& text() const { return text_; }

  /// Each extent is rounded up to whole blocks.
  [[nodiscard]] Integers padded_shape(Integers plain) const;
  /// The shape of the plain form, with any padding.
  [[nodiscard]] Integers plain_shape(const Integers& stored) const;

  [[nodiscard]] ValueId to_plain(ValueId stored) const;
  /// Drops the padding, so that the result has `extents`.
  [[nodiscard]] ValueId to_plain(ValueId stored, const Integers& extents) const;
  /// Fills the last blocks with zeros.
  [[nodiscard]] ValueId to_whole_blocks(ValueId plain) const;
  /// `plain` has whole blocks.
  [[nodiscard]] ValueId to_stored(ValueId plain) const;

  /// For an operand that broadcasts against the stored form of a tensor of the shape `plain`: one
  /// that broadcasts against the plain form, to the same effect.
  [[nodiscard]] ValueId to_plain_operand(ValueId operand, const Integers& plain) const;

 private:
  struct Axis {
    /// The plain axis that it is a part of.
    std::size_t whole;
    /// 0 for a capital.
    std::int64_t block;
  };

  [[nodiscard]] bool parse(std::string_view plain);
  [[nodiscard]] Integers stored_shape(const Integers& plain) const;
  [[nodiscard]] ValueId merged(ValueId stored) const;
  [[nodiscard]] Integers merged_shape(const Integers& stored) const;

  Builder& builder_;
  std::string text_;
  std::vector<Axis> axes_;
  /// By plain axis: the product of its blocks.
  Integers blocks_;
  /// The stored axes, with the parts of each plain axis side by side.
  std::vector<std::size_t> order_;
};

/// `W`, `HW` or `DHW`.
[[nodiscard]] std::string spatial_letters(std::size_t axes);

}  // namespace opbridge::relay
