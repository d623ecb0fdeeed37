#include "graph/offload/native/convolution.h"

#include <algorithm>
#include <vector>

#include "graph/offload/native/left_factor.h"
#include "graph/offload/native/matmul.h"
#include "graph/offload/native/winograd.h"

namespace opbridge::cpu {
namespace {

constexpr std::int64_t kMostPixels = 258;
constexpr std::int64_t kTaskChannels = 64;

std::int64_t pixels_of(const Windows& w) { return w.batch * w.down.output * w.across.output; }

bool is_padded(const Slide& slide) {
  return slide.padding > 0 || reach(slide, slide.output) > slide.input;
}

bool is_pointwise(const Slide& slide) {
  return slide.kernel == 1 && slide.stride == 1 && slide.padding == 0 &&
         slide.output == slide.input;
}

/// A product whose rows are the windows, read where they lie. If there is padding, or the input
/// is not yet in words, each thread copies the band of image rows that it needs. The padded images
/// count as one tall one.
class DirectConvolution {
 public:
  DirectConvolution(const Machine& machine, const Windows& windows, const PackedMatrix& weights)
      : machine_(machine),
        w_(windows),
        weights_(weights),
        multiply_(machine.products(weights.precision()).multiply),
        pixel_floats_(words_for(w_.input_channels, weights.precision())),
        pads_(
            w_.has_planes || is_padded(w_.down) || is_padded(w_.across) ||
            !lies_in_words({w_.input, w_.input_channels}, w_.input_channels, weights.precision())),
        height_(pads_ ? reach(w_.down, w_.down.output) : w_.down.input),
        row_floats_((pads_ ? reach(w_.across, w_.across.output) : w_.across.input) *
                    pixel_floats_) {
    const std::int64_t adjacent = w_.across.dilation == 1 ? w_.across.kernel : 1;
    segment_floats_ = adjacent * pixel_floats_;
    for (std::int64_t i = 0; i < w_.down.kernel; ++i) {
      for (std::int64_t j = 0; j < w_.across.kernel; j += adjacent) {
        segments_.push_back(i * w_.down.dilation * row_floats_ +
                            j * w_.across.dilation * pixel_floats_);
      }
    }
  }

  void run() const {
    const std::int64_t pixels = pixels_of(w_);
    const std::int64_t across = divide_up(w_.output_channels, kTaskChannels);
    const int workers = machine_.workers_for(static_cast<double>(pixels * w_.output_channels) *
                                             static_cast<double>(weights_.rows()));
    std::int64_t down = divide_up(pixels, kMostPixels);
    if (pixels >= w_.output_channels || across < 2 * workers) down = round_up(down, workers);
    const std::int64_t block = round_up(divide_up(pixels, down), kTileRows);
    std::int64_t band_rows = 0;
    for (std::int64_t first = 0; pads_ && first < pixels; first += block) {
      band_rows =
          std::max(band_rows, end_row(std::min(pixels, first + block) - 1) - top_row(first));
    }
    machine_.run(divide_up(pixels, block) * across, workers, sum_floats() + band_rows * row_floats_,
                 [&](std::int64_t task, Worker& worker) {
                   const std::int64_t first = task / across * block;
                   compute(first, std::min(block, pixels - first), task % across * kTaskChannels,
                           worker);
                 });
  }

 private:
  /// The scratch memory starts with the unfinished sums of an output that would round them.
  [[nodiscard]] std::int64_t sum_floats() const {
    return w_.output.is_float() ? 0 : kMostPixels * kTaskChannels;
  }

  [[nodiscard]] std::int64_t top_row(std::int64_t pixel) const {
    const std::int64_t row = pixel / w_.across.output;
    return row / w_.down.output * height_ + row % w_.down.output * w_.down.stride;
  }

  [[nodiscard]] std::int64_t end_row(std::int64_t pixel) const {
    return top_row(pixel) + reach(w_.down, 1);
  }

  /// The first pixels of row `y` of an image.
  void copy_pixels(std::int64_t image, std::int64_t y, std::int64_t pixels, float* to) const {
    const std::int64_t channels = w_.input_channels;
    const std::int64_t plane = w_.down.input * w_.across.input;
    if (w_.has_planes) {
      return machine_.routines().interleave(
          w_.input + (image * channels * plane + y * w_.across.input), plane, channels, pixels, to);
    }
    const ConstPointer from = w_.input + (image * plane + y * w_.across.input) * channels;
    const std::int64_t padded = pixel_floats_ * per_word(weights_.precision());
    const Pointer words(to, weights_.precision());
    machine_.routines().copy_rows(
        padded == channels
            ? RowCopy{from, 0, 1, words, 0, 1, pixels * channels}
            : RowCopy{from, channels, 1, words, padded, pixels, channels, padded - channels});
  }

  void copy_band(std::int64_t first, std::int64_t end, float* to) const {
    const std::int64_t lead = std::min(w_.across.padding * pixel_floats_, row_floats_);
    const std::int64_t kept = std::min(w_.across.input * pixel_floats_, row_floats_ - lead);
    for (std::int64_t row = first; row < end; ++row, to += row_floats_) {
      const std::int64_t y = row % height_ - w_.down.padding;
      if (w_.down.kernel == 1 && row % height_ % w_.down.stride != 0) continue;
      float* rest = to;
      if (y >= 0 && y < w_.down.input) {
        copy_pixels(row / height_, y, kept / pixel_floats_, std::fill_n(to, lead, 0.0F));
        rest += lead + kept;
      }
      std::fill(rest, to + row_floats_, 0.0F);
    }
  }

  void compute(std::int64_t first, std::int64_t pixels, std::int64_t channel,
               Worker& worker) const {
    const std::int64_t origin = pads_ ? top_row(first) : 0;
    float* const band = worker.scratch + sum_floats();
    if (pads_ && worker.held != first) {
      copy_band(origin, end_row(first + pixels - 1), band);
      worker.held = first;
    }
    std::int64_t row_offsets[kMostPixels];
    for (std::int64_t i = 0; i < pixels;) {
      const std::int64_t start = (top_row(first + i) - origin) * row_floats_;
      for (std::int64_t x = (first + i) % w_.across.output; x < w_.across.output && i < pixels;
           ++x) {
        row_offsets[i++] = start + x * w_.across.stride * pixel_floats_;
      }
    }
    const std::int64_t panel_width = machine_.routines().panel_width;
    const std::int64_t end = std::min(channel + kTaskChannels, w_.output_channels);
    for (; channel < end; channel += panel_width) {
      sum_panel({.rows = pixels,
                 .columns = std::min(panel_width, end - channel),
                 .a = pads_ ? band : w_.input.as(),
                 .row_offsets = row_offsets,
                 .b_stride = weights_.stride(channel),
                 .c = w_.output + (first * w_.output_channels + channel),
                 .c_stride = w_.output_channels,
                 .epilogue = moved(w_.epilogue, first, channel)},
                channel, worker.scratch);
    }
  }

  /// Each stretch of the sum is several whole segments, or a part of one.
  void sum_panel(const PanelProduct& whole, std::int64_t channel, float* sums) const {
    const std::int64_t most = machine_.routines().panel_depth;
    const std::int64_t count = std::ssize(segments_);
    const std::int64_t together =
        even_block(count, std::max<std::int64_t>(1, most / segment_floats_));
    const std::int64_t depth = even_block(segment_floats_, most);
    for (std::int64_t segment = 0; segment < count; segment += together) {
      for (std::int64_t at = 0; at < segment_floats_; at += depth) {
        PanelProduct product = whole;
        product.a += at;
        product.depth = std::min(depth, segment_floats_ - at);
        product.segments = std::min(together, count - segment);
        product.segment_offsets = &segments_[segment];
        const std::int64_t row = segment * segment_floats_ + at;
        const std::int64_t rows = product.segments * product.depth;
        product.b = weights_.at(row, channel);
        product.upcoming = product.b + rows * product.b_stride;
        product.upcoming_count =
            std::min(rows * product.b_stride, weights_.end() - product.upcoming);
        continue_sum(product, row == 0, row + rows == weights_.rows(), sums, kTaskChannels);
        multiply_(product);
      }
    }
  }

  const Machine& machine_;
  const Windows& w_;
  const PackedMatrix& weights_;
  Multiply multiply_;
  /// The words of one pixel of the input.
  std::int64_t pixel_floats_;
  bool pads_;
  /// Of the images that the product reads.
  std::int64_t height_;
  std::int64_t row_floats_;
  /// The contiguous runs of a window: how long they are, and where each starts.
  std::int64_t segment_floats_;
  std::vector<std::int64_t> segments_;
};

template <class Row>
void for_each_row(const Machine& machine, const Windows& w, const Row& compute) {
  // Each tap is a load, and so takes several times as long as a term of a matmul.
  const double work = 4.0 * static_cast<double>(pixels_of(w) * w.output_channels) *
                      static_cast<double>(w.down.kernel * w.across.kernel);
  machine.run(w.batch * w.down.output, machine.workers_for(work), 0,
              [&](std::int64_t row, Worker&) { compute(row); });
}

}  // namespace

void convolve(const Machine& machine, const Windows& windows, const PackedMatrix& weights) {
  const bool tries_winograd = weights.precision() == Precision::kFloat32 && winograd_pays(windows);
  if (tries_winograd && convolve_by_winograd(machine, windows, weights)) return;
  convolve_directly(machine, windows, weights);
}

void convolve_directly(const Machine& machine, const Windows& windows,
                       const PackedMatrix& weights) {
  if (pixels_of(windows) == 0 || windows.output_channels == 0) return;
  if (windows.has_planes || !is_pointwise(windows.down) || !is_pointwise(windows.across)) {
    DirectConvolution(machine, windows, weights).run();
    return;
  }
  matmul(machine,
         {.m = pixels_of(windows),
          .n = windows.output_channels,
          .k = windows.input_channels,
          .a = {windows.input, windows.input_channels},
          .c = windows.output,
          .c_row_stride = windows.output_channels,
          .epilogue = windows.epilogue,
          .precision = weights.precision()},
         weights);
}

void convolve_depthwise(const Machine& machine, const Windows& windows, const float* weights) {
  for_each_row(machine, windows,
               [&](std::int64_t row) { machine.routines().depthwise_row(windows, row, weights); });
}

void max_pool(const Machine& machine, const Windows& windows) {
  for_each_row(machine, windows,
               [&](std::int64_t row) { machine.routines().max_pool_row(windows, row); });
}

}  // namespace opbridge::cpu
