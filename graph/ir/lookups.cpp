#include "graph/ir/lookups.h"

#include "graph/ir/match.h"

namespace opbridge::lookups {
namespace {

using Tensor = TracedCall::Tensor;
using Check = Fused::Term::Check;

/// NumPy's advanced indexing. The index tensors are broadcast together, and their axes take the
/// place of those that they index if these are neighbours, or else they come first.
///
///     x[A, B, C] with i[N]:     x[:, i] is [A, N, C]     x[i, :, i] is [N, B]
class Lookup {
 public:
  Lookup(TracedCall& call, Tensor source, std::vector<std::optional<Tensor>> indices, Check check)
      : source_(std::move(source)), indices_(std::move(indices)), check_(check) {
    TracedCall::require(indices_.size() <= source_.shape.size());
    indices_.resize(source_.shape.size());
    std::vector<std::size_t> indexed;
    Sizes common;
    for (std::size_t axis = 0; axis < indices_.size(); ++axis) {
      if (!indices_[axis]) {
        space_.push_back(source_.shape[axis]);
        continue;
      }
      indexed.push_back(axis);
      TracedCall::require(broadcast_into(common, call.as_indices(*indices_[axis]).shape));
    }
    TracedCall::require(!indexed.empty());
    first_ = indexed.back() - indexed.front() < indexed.size() ? indexed.front() : 0;
    rank_ = common.size();
    space_.insert(space_.begin() + first_, common.begin(), common.end());
  }

  /// Along one axis.
  Lookup(TracedCall& call, const Tensor& source, std::size_t axis, const Tensor& indices)
      : Lookup(call, source, after_gaps(axis, indices), Check::kFromStart) {}

  [[nodiscard]] const Sizes& space() const { return space_; }

  /// In the source, for a point of the space.
  Point operator()(Body& body, Point at) const {
    const Point among_indices(at.begin() + first_, at.begin() + first_ + rank_);
    at.erase(at.begin() + first_, at.begin() + first_ + rank_);
    for (std::size_t axis = 0; axis < indices_.size(); ++axis) {
      if (!indices_[axis]) continue;
      at.insert(at.begin() + axis, body.position(body.read(indices_[axis]->position, among_indices),
                                                 source_.shape[axis], check_));
    }
    return at;
  }

  [[nodiscard]] Rewrite as_read(const TracedCall& call) const {
    call.require_shape(space_);
    return {[lookup = *this](Body& body, const Point& at) {
      return body.read(lookup.source_.position, lookup(body, at));
    }};
  }

  [[nodiscard]] Rewrite as_write(const Tensor& values) const {
    Sizes shape = space_;
    TracedCall::require(broadcast_into(shape, values.shape) && shape == space_ &&
                        values.dtype == source_.dtype);
    TracedCall::require(product(space_) != 0, "an operand is empty");
    return {[values](Body& body, const Point& at) { return body.read(values.position, at); }, *this,
            space_};
  }

 private:
  static std::vector<std::optional<Tensor>> after_gaps(std::size_t count, const Tensor& last) {
    std::vector<std::optional<Tensor>> list(count);
    list.emplace_back(last);
    return list;
  }

  Tensor source_;
  /// By the source's axes.
  std::vector<std::optional<Tensor>> indices_;
  Check check_;
  Sizes space_;
  /// Where the axes of the indices lie in the space.
  std::size_t first_ = 0;
  std::size_t rank_ = 0;
};

/// For `index_select` and `index_copy_`, which take an index with no axes as one of length 1.
Lookup along_dim(TracedCall& call) {
  const Tensor self = call.tensor("self");
  Tensor indices = call.tensor("index");
  TracedCall::require(indices.shape.size() <= 1);
  indices.shape.resize(1, 1);
  return {call, self, call.axes("dim", self.shape.size()).at(0), indices};
}

Lookup by_indices(TracedCall& call) {
  return {call, call.tensor("self"), call.tensors("indices"), Check::kFromEitherEnd};
}

}  // namespace

Rewrite embedding(TracedCall& call) {
  return Lookup(call, call.tensor("weight"), 0, call.tensor("indices")).as_read(call);
}

Rewrite index(TracedCall& call) { return by_indices(call).as_read(call); }

Rewrite index_select(TracedCall& call) { return along_dim(call).as_read(call); }

Rewrite index_copy(TracedCall& call) {
  const Lookup lookup = along_dim(call);
  TracedCall::require(call.tensor("source").shape == lookup.space());
  return lookup.as_write(call.tensor("source"));
}

Rewrite index_put(TracedCall& call) {
  TracedCall::require(!call.has("accumulate") || call.number("accumulate").number() == 0,
                      "it accumulates");
  return by_indices(call).as_write(call.tensor("values"));
}

Rewrite gather(TracedCall& call) {
  const Tensor self = call.tensor("self");
  const Tensor indices = call.as_indices(call.tensor("index"));
  const std::size_t axis = call.axes("dim", self.shape.size()).at(0);
  TracedCall::require(indices.shape.size() == self.shape.size());
  call.require_shape(indices.shape);
  for (std::size_t other = 0; other < self.shape.size(); ++other) {
    if (other != axis) call.need(self.shape[other] - indices.shape[other]);
  }
  return {[=](Body& body, Point at) {
    at[axis] = body.position(body.read(indices.position, at), self.shape[axis], Check::kGather);
    return body.read(self.position, at);
  }};
}

}  // namespace opbridge::lookups
