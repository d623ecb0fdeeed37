// PyTorch's allocators, intra-op threads and streams, behind the lower layers' interface.
#pragma once

#include "bridge/visibility.h"
#include "kernels/loader/host.h"

namespace c10 {
struct Allocator;
}

namespace opbridge {

[[nodiscard]] c10::Allocator* cuda_allocator();

[[nodiscard]] OPBRIDGE_CORE_API const Host& torch_host();

/// What the host's `check_interrupt` calls. Only the program that owns the signals can supply it.
OPBRIDGE_CORE_API void set_interrupt_check(void (*check)());

}  // namespace opbridge
