// Presents PyTorch's tensors to a kernel as its signature promises, copying only if it must.
#pragma once

#include "bridge/ops/bound_call.h"
#include "bridge/ops/storage.h"

namespace opbridge {

using RealCall = BoundCall<ConcreteSizes>;

/// One tensor as the kernel sees it.
struct Slot {
  // NOLINTNEXTLINE(*-member-init): a call has no time to clear `view`.
  Slot(const Parameter& role, const at::Tensor& given, bool is_written)
      : parameter(&role), tensor(&given), written(is_written) {}

  const Parameter* parameter;
  const at::Tensor* tensor;
  bool written;
  /// Whether it may share memory with a tensor that is written, and so must be read from a copy.
  bool overlaps = false;
  /// Defined if the kernel cannot be given `tensor` itself.
  at::Tensor copy;
  RealCall::Shape sizes;
  RealCall::Shape strides;
  DLTensor view;
};

/// Sets `overlaps` in the slots of a call's inputs. Throws Error if the writes are ambiguous.
void find_overlaps(const std::string& op, std::span<Slot> inputs);

/// Makes a kernel call's checks of storages and overlaps, before the inputs are split or copied.
/// Says for each tensor among them whether it is only read, and may share memory with one that is
/// written. Tensors that have no memory of their own all may.
std::vector<bool> inspect_memory(const Invocation& call);

class Presenter {
 public:
  /// Keeps all three references.
  Presenter(const Signature& signature, const RealCall& bound, const Variant& variant)
      : signature_(signature), bound_(bound), variant_(variant) {}

  /// Fills `slot.view`, which points into the slot: that must not move afterwards.
  void present(Slot& slot) const;

 private:
  [[nodiscard]] RealCall::Shape full_shape(const Parameter& parameter,
                                           const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor compact_copy(const Parameter& parameter, const at::Tensor& tensor) const;
  bool view(Slot& slot, const at::Tensor& tensor) const;
  [[nodiscard]] bool is_compact_as_seen(const Parameter& parameter, const at::Tensor& tensor) const;
  bool rearrange(Slot& slot, const at::Tensor& tensor) const;

  const Signature& signature_;
  const RealCall& bound_;
  const Variant& variant_;
};

}  // namespace opbridge
