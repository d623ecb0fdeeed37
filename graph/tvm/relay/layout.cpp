#include "graph/tvm/relay/layout.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "graph/bundle/limits.h"

namespace opbridge::relay {

Layout::Layout(Builder& builder, std::string_view attribute, std::string_view plain,
               std::string_view unset)
    : builder_(builder),
      text_(builder.attributes.text(attribute, unset)),
      blocks_(plain.size(), 1) {
  if (!parse(plain)) builder.attributes.unsupported(attribute);
  order_.resize(axes_.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](std::size_t at) {
    return std::tuple(axes_[at].whole, axes_[at].block != 0, at);
  });
}

bool Layout::parse(std::string_view plain) {
  std::string capitals;
  const char* const end = text_.data() + text_.size();
  for (const char* at = text_.data(); at != end; ++at) {
    std::uint16_t block = 0;
    const char* const letter = std::from_chars(at, end, block).ptr;
    if (letter == end || (letter != at && block == 0)) return false;
    at = letter;
    const std::size_t whole = plain.find(static_cast<char>(block == 0 ? *at : *at - 'a' + 'A'));
    if (whole == std::string_view::npos) return false;
    axes_.push_back({whole, block});
    if (block == 0) capitals += *at;
    blocks_[whole] *= std::max<std::int64_t>(block, 1);
    if (blocks_[whole] > limits::kWindowSetting) return false;
  }
  return std::ranges::is_permutation(capitals, plain);
}

Integers Layout::padded_shape(Integers plain) const {
  for (std::size_t axis = 0; axis < plain.size(); ++axis)
    plain[axis] = (plain[axis] + blocks_[axis] - 1) / blocks_[axis] * blocks_[axis];
  return plain;
}

Integers Layout::stored_shape(const Integers& plain) const {
  Integers stored;
  for (const auto [whole, block] : axes_)
    stored.push_back(block != 0 ? block : plain[whole] / blocks_[whole]);
  return stored;
}

Integers Layout::merged_shape(const Integers& stored) const {
  if (stored.size() != axes_.size()) builder_.misfit();
  Integers plain(blocks_.size(), 1);
  for (std::size_t at = 0; at < axes_.size(); ++at) plain[axes_[at].whole] *= stored[at];
  return plain;
}

Integers Layout::plain_shape(const Integers& stored) const {
  Integers plain = merged_shape(stored);
  if (stored_shape(plain) != stored) builder_.misfit();
  return plain;
}

ValueId Layout::merged(ValueId stored) const {
  const Integers plain = merged_shape(builder_.shape(stored));
  return builder_.reshaped(builder_.permuted(stored, order_), plain);
}

ValueId Layout::to_plain(ValueId stored) const {
  return to_plain(stored, plain_shape(builder_.shape(stored)));
}

ValueId Layout::to_plain(ValueId stored, const Integers& extents) const {
  if (padded_shape(extents) != plain_shape(builder_.shape(stored))) builder_.misfit();
  const ValueId plain = merged(stored);
  return builder_.view(plain, extents, builder_.strides(plain));
}

ValueId Layout::to_whole_blocks(ValueId plain) const {
  const Integers extents = builder_.shape(plain);
  Integers missing = padded_shape(extents);
  std::ranges::transform(missing, extents, missing.begin(), std::minus());
  return builder_.padded(plain, Integers(missing.size()), missing);
}

ValueId Layout::to_stored(ValueId plain) const {
  const Integers stored = stored_shape(builder_.shape(plain));
  Integers split;
  std::vector<std::size_t> inverse(order_.size());
  for (const std::size_t at : order_) {
    inverse[at] = split.size();
    split.push_back(stored[at]);
  }
  return builder_.permuted(builder_.reshaped(plain, split), inverse);
}

ValueId Layout::to_plain_operand(ValueId operand, const Integers& plain) const {
  Integers extents = builder_.shape(operand);
  if (extents.size() > axes_.size()) builder_.misfit();
  extents.insert(extents.begin(), axes_.size() - extents.size(), 1);
  operand = builder_.reshaped(operand, extents);
  // A plain axis broadcasts as a whole, so an operand that varies along one part needs them all.
  const Integers varies = merged_shape(extents);
  const Integers stored = stored_shape(plain);
  for (std::size_t at = 0; at < axes_.size(); ++at) {
    if (varies[axes_[at].whole] != 1 && blocks_[axes_[at].whole] != 1) extents[at] = stored[at];
  }
  return merged(builder_.expanded(operand, extents));
}

std::string spatial_letters(std::size_t axes) { return std::string("DHW").substr(3 - axes); }

}  // namespace opbridge::relay
