// NVIDIA's run-time compiler, which every CUDA build of PyTorch brings. It needs no GPU.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

namespace opbridge {

/// No product is fused into a sum unless the code says so, as on the CPU.
inline constexpr std::array kCudaOptions{"--std=c++17", "--fmad=false", "--disable-warnings"};

[[nodiscard]] bool has_nvrtc();

/// An image of each source for a GPU such as 90, through the compile cache. It is a cubin, or PTX
/// if the GPU is newer than NVRTC. Throws Error, with NVRTC's output, on failure.
[[nodiscard]] std::vector<std::string> compile_cuda(std::span<const std::string> sources,
                                                    int capability);

}  // namespace opbridge
