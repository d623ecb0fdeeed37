// Follows the text of generated kernels, and exports one op that launches any of them.
#include <opbridge/cuda.h>

namespace {

using namespace opbridge;

/// Every parameter is an address or a long.
template <class... Parameters>
void launch_with(Context context, void (*kernel)(Parameters...), cuda::Grid3 grid,
                 In<int64_t, 1> numbers) {
  int64_t values[sizeof...(Parameters)];
  cudaMemcpy(values, numbers.data(), sizeof(values), cudaMemcpyDeviceToHost);
  [&]<size_t... At>(std::index_sequence<At...>) {
    cuda::launch(context, kernel, grid, (Parameters)values[At]...);
  }(std::index_sequence_for<Parameters...>());
}

template <auto Kernel>
void launcher(Context context, cuda::Grid3 grid, In<int64_t, 1> numbers) {
  launch_with(context, Kernel, grid, numbers);
}

/// `memory` is what the addresses may point into.
void launch_(Context context, List<Out<uint8_t, 1>> /*memory*/, In<int64_t, 1> numbers,
             int64_t kernel, int64_t columns, int64_t rows, int64_t width, int64_t height) {
  void (*const launchers[])(Context, cuda::Grid3, In<int64_t, 1>) = {LAUNCHERS nullptr};
  launchers[kernel](context, {{columns, rows}, dim3(width, height)}, numbers);
}

}  // namespace

OPBRIDGE_EXPORT_CUDA(launch_,
                     "(memory: mut list uint8[*], numbers: int64[N], kernel: int, columns: int,"
                     " rows: int, width: int, height: int) -> () @align(1)");
