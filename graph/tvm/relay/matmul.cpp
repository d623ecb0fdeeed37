#include "graph/tvm/relay/matmul.h"

#include <algorithm>
#include <numeric>

namespace opbridge::relay {
namespace {

ValueId take_matrices(Builder& builder, std::string_view flag, bool unset) {
  if (builder.attributes.flag(flag, unset)) return builder.permuted(builder.take(), {0, 2, 1});
  return builder.permuted(builder.take(), {0, 1, 2});
}

}  // namespace

ValueId dense(Builder& builder) {
  const ValueId data = builder.take();
  const ValueId weight = builder.permuted(builder.take(), {1, 0});
  const std::int64_t depth = builder.shape(weight)[0];
  const std::int64_t units = builder.shape(weight)[1];
  builder.attributes.expect("units", {units});
  Integers extents = builder.shape(data);
  if (extents.empty() || extents.back() != depth) builder.misfit();
  const std::int64_t rows =
      std::accumulate(extents.begin(), extents.end() - 1, std::int64_t{1}, std::multiplies<>());
  extents.back() = units;
  const NamedValues operands{{"self", builder.reshaped(data, {rows, depth})}, {"mat2", weight}};
  return builder.reshaped(builder.call("mm", operands, {}, {rows, units}), extents);
}

ValueId batch_matmul(Builder& builder) {
  const ValueId a = take_matrices(builder, "transpose_a", false);
  const ValueId b = take_matrices(builder, "transpose_b", true);
  Integers left = builder.shape(a);
  Integers right = builder.shape(b);
  if (left[2] != right[1]) builder.misfit();
  left[0] = right[0] = std::max(left[0], right[0]);
  const NamedValues operands{{"self", builder.expanded(a, left)},
                             {"mat2", builder.expanded(b, right)}};
  return builder.call("bmm", operands, {}, {left[0], left[1], right[2]});
}

}  // namespace opbridge::relay
