// Hides how autograd nodes are owned, which differs between PyTorch's releases.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <type_traits>

namespace opbridge {

using NodePointer = decltype(torch::autograd::Edge::function);

template <class Base = torch::autograd::Node>
class NodeBase : public Base {
 public:
  using Base::Base;

  [[nodiscard]] NodePointer self() {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Base>) {
      return this->getptr();
    } else {
      return this->shared_from_this();
    }
  }

  // Overrides where nodes are intrusive: a weak reference must not keep saved tensors alive.
  // NOLINTNEXTLINE(modernize-use-override)
  void release_resources() {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Base>) {
      this->release_variables();
      Base::release_resources();
    }
  }
};

template <class Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<Node>(new Node(std::forward<Arguments>(arguments)...),
                                 [](auto* node) { deleteNode(node); });
  }
}

/// Call it once the node is complete.
inline void announce([[maybe_unused]] const NodePointer& node) {
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  torch::autograd::fire_node_creation_hooks(node);
#endif
}

}  // namespace opbridge
