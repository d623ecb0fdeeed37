#include "graph/offload/native/separable.h"

#include <algorithm>
#include <cstring>

#include "graph/offload/native/convolution.h"
#include "graph/offload/native/matmul.h"

namespace opbridge::cpu {
namespace {

/// How much of the second-level cache a band may take.
constexpr std::int64_t kBandFloats = 64 * 1024;

struct RowRange {
  std::int64_t first, end;

  [[nodiscard]] std::int64_t count() const { return end - first; }
};

class BandedConvolution {
 public:
  BandedConvolution(const Machine& machine, const Separable& layers)
      : machine_(machine),
        layers_(layers),
        w_(layers.windows),
        input_row_(w_.across.input * w_.input_channels),
        output_row_(w_.across.output * w_.output_channels),
        workers_(machine.workers_for(static_cast<double>(w_.batch * w_.down.output * output_row_) *
                                     static_cast<double>(4 * w_.down.kernel * w_.across.kernel))),
        band_(even_block(w_.down.output,
                         std::clamp<std::int64_t>(kBandFloats / scratch_floats(1), 1,
                                                  divide_up(w_.batch * w_.down.output, workers_)))),
        bands_(divide_up(w_.down.output, band_)) {}

  void run() const {
    machine_.run(w_.batch * bands_, workers_, scratch_floats(band_),
                 [this](std::int64_t task, Worker& worker) { compute(task, worker); });
  }

 private:
  /// The depthwise layer's input comes first, and then its output.
  [[nodiscard]] std::int64_t scratch_floats(std::int64_t rows) const {
    return input_floats(rows) + rows * output_row_;
  }

  [[nodiscard]] std::int64_t input_floats(std::int64_t rows) const {
    return layers_.before ? round_up(reach(w_.down, rows) * input_row_, kLineFloats) : 0;
  }

  [[nodiscard]] RowRange written_by(std::int64_t task) const {
    const std::int64_t first = task % bands_ * band_;
    return {first, std::min(first + band_, w_.down.output)};
  }

  [[nodiscard]] RowRange read_by(std::int64_t task) const {
    const RowRange rows = written_by(task);
    const std::int64_t top = rows.first * w_.down.stride - w_.down.padding;
    return {std::clamp<std::int64_t>(top, 0, w_.down.input),
            std::clamp<std::int64_t>(top + reach(w_.down, rows.count()), 0, w_.down.input)};
  }

  void mix(const Separable::Pointwise& layer, const float* from, std::int64_t pixels, float* to,
           std::int64_t first_pixel) const {
    const std::int64_t depth = layer.weights->rows();
    matmul(machine_.alone(),
           {.m = pixels,
            .n = layer.output_channels,
            .k = depth,
            .a = {from, depth},
            .c = to,
            .c_row_stride = layer.output_channels,
            .epilogue = moved(layer.epilogue, first_pixel, 0)},
           *layer.weights);
  }

  /// The rows that the band's windows cover. Those that the worker's last band had are kept.
  [[nodiscard]] const float* input_of(std::int64_t task, Worker& worker) const {
    const RowRange rows = read_by(task);
    const std::int64_t first_row = task / bands_ * w_.down.input + rows.first;
    if (!layers_.before) return w_.input.as() + first_row * input_row_;

    std::int64_t kept = 0;
    if (task % bands_ != 0 && worker.held == task - 1) {
      const RowRange last = read_by(task - 1);
      kept = std::max<std::int64_t>(0, last.end - rows.first);
      std::memmove(worker.scratch, worker.scratch + (last.count() - kept) * input_row_,
                   kept * input_row_ * sizeof(float));
    }
    worker.held = task;
    const std::int64_t width = w_.across.input;
    mix(*layers_.before,
        w_.input.as() + (first_row + kept) * width * layers_.before->weights->rows(),
        (rows.count() - kept) * width, worker.scratch + kept * input_row_, 0);
    return worker.scratch;
  }

  void compute(std::int64_t task, Worker& worker) const {
    const RowRange read = read_by(task);
    const RowRange written = written_by(task);
    const std::int64_t pixel = (task / bands_ * w_.down.output + written.first) * w_.across.output;
    Windows band = w_;
    band.batch = 1;
    band.down.input = read.count();
    band.down.output = written.count();
    band.down.padding += read.first - written.first * w_.down.stride;
    band.input = input_of(task, worker);
    band.output = layers_.after ? worker.scratch + input_floats(band_)
                                : w_.output.as() + pixel * w_.output_channels;
    band.epilogue = moved(w_.epilogue, pixel, 0);
    convolve_depthwise(machine_.alone(), band, layers_.weights);
    if (layers_.after) {
      mix(*layers_.after, band.output.as(), written.count() * w_.across.output,
          w_.output.as() + pixel * layers_.after->output_channels, pixel);
    }
  }

  const Machine& machine_;
  const Separable& layers_;
  const Windows& w_;
  /// The floats in one row of the depthwise layer's images.
  std::int64_t input_row_;
  std::int64_t output_row_;
  int workers_;
  /// The rows of the output in each band, and the bands in each image.
  std::int64_t band_;
  std::int64_t bands_;
};

}  // namespace

void convolve_separable(const Machine& machine, const Separable& layers) {
  const Windows& w = layers.windows;
  if (w.batch * w.down.output * w.across.output != 0) BandedConvolution(machine, layers).run();
}

}  // namespace opbridge::cpu
