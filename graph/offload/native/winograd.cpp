#include "graph/offload/native/winograd.h"

#include <algorithm>
#include <atomic>

namespace opbridge::cpu {
namespace {

constexpr int kTaps = 9;
/// How many tiles share one transform of the weights, and how many input channels go at once.
constexpr std::int64_t kMostTiles = 36;
constexpr std::int64_t kMostDepth = 64;

std::int64_t tiles_of(const Windows& w) {
  return w.batch * divide_up(w.down.output, kWinogradOutputs) *
         divide_up(w.across.output, kWinogradOutputs);
}

/// An odd number of cache lines, so that the points do not compete for one set of the cache.
std::int64_t point_stride(std::int64_t floats) {
  return (divide_up(floats, kLineFloats) | 1) * kLineFloats;
}

/// A task is one block of tiles and one panel of output channels.
class Winograd {
 public:
  Winograd(const Machine& machine, const Windows& windows, const PackedMatrix& weights)
      : machine_(machine),
        routines_(machine.routines()),
        multiply_(machine.products().multiply),
        w_(windows),
        weights_(weights),
        tiles_(tiles_of(w_)),
        panels_(divide_up(w_.output_channels, routines_.panel_width)),
        workers_(machine.workers_for(static_cast<double>(tiles_ * kWinogradPoints) *
                                     static_cast<double>(w_.input_channels * w_.output_channels))),
        block_(choose_block()),
        depth_(even_block(w_.input_channels, kMostDepth, kLineFloats)),
        input_stride_(point_stride(block_ * depth_)),
        weight_stride_(point_stride(depth_ * routines_.panel_width)),
        sum_stride_(point_stride(block_ * routines_.panel_width)) {}

  bool run() {
    const std::int64_t input_floats =
        divide_up(w_.input_channels, depth_) * kWinogradPoints * input_stride_;
    machine_.run(divide_up(tiles_, block_) * panels_, workers_, inputs_start() + input_floats,
                 [this](std::int64_t task, Worker& worker) {
                   compute(task / panels_ * block_, task % panels_ * routines_.panel_width, worker);
                 });
    return is_finite_;
  }

 private:
  /// Threads that share a block each transform its inputs; those that do not, all the weights.
  [[nodiscard]] std::int64_t choose_block() const {
    std::int64_t blocks = divide_up(tiles_, kMostTiles);
    if (blocks * panels_ % workers_ != 0) blocks = round_up(blocks, workers_);
    return divide_up(tiles_, blocks);
  }

  /// The scratch memory holds the sums, one row of points of the weights, and the inputs.
  [[nodiscard]] std::int64_t weights_start() const { return kWinogradPoints * sum_stride_; }
  [[nodiscard]] std::int64_t inputs_start() const {
    return weights_start() + kWinogradInputs * weight_stride_;
  }

  void compute(std::int64_t first, std::int64_t column, Worker& worker) {
    const WinogradTiles sums{first,
                             std::min(block_, tiles_ - first),
                             column,
                             std::min(routines_.panel_width, w_.output_channels - column),
                             worker.scratch,
                             sum_stride_,
                             routines_.panel_width};
    WinogradTiles inputs{first,         sums.count, 0, 0, worker.scratch + inputs_start(),
                         input_stride_, depth_};
    for (; inputs.first_channel < w_.input_channels; inputs.first_channel += depth_) {
      inputs.channels = std::min(depth_, w_.input_channels - inputs.first_channel);
      if (worker.held != first) routines_.winograd_input(w_, inputs);
      accumulate(inputs, sums, worker.scratch + weights_start());
      inputs.data += kWinogradPoints * input_stride_;
    }
    worker.held = first;
    if (!routines_.winograd_output(w_, sums)) is_finite_ = false;
  }

  void accumulate(const WinogradTiles& inputs, const WinogradTiles& sums, float* points) const {
    const std::int64_t stride = weights_.stride(sums.first_channel);
    for (int point = 0; point < kWinogradPoints; ++point) {
      if (point % kWinogradInputs == 0) {
        routines_.winograd_weights(weights_.at(inputs.first_channel, sums.first_channel),
                                   w_.input_channels * stride, inputs.channels * stride,
                                   point / kWinogradInputs, points, weight_stride_);
      }
      PanelProduct product{.rows = sums.count,
                           .columns = stride,
                           .a = inputs.data + point * inputs.point_stride,
                           .depth = inputs.channels,
                           .a_stride = inputs.tile_stride,
                           .b = points + point % kWinogradInputs * weight_stride_,
                           .b_stride = stride,
                           .c = sums.data + point * sums.point_stride,
                           .c_stride = sums.tile_stride};
      continue_sum(product, inputs.first_channel == 0, false);
      look_ahead(product, inputs.first_channel + depth_, sums.first_channel, point);
      multiply_(product);
    }
  }

  /// Each point fetches a quarter of one tap of the weights that come next.
  void look_ahead(PanelProduct& product, std::int64_t channel, std::int64_t column,
                  int point) const {
    constexpr int kParts = kWinogradPoints / kTaps;
    if (channel >= w_.input_channels) {
      channel = 0;
      column += routines_.panel_width;
      if (column >= w_.output_channels) column = 0;
    }
    product.upcoming_count =
        std::min(depth_, w_.input_channels - channel) * weights_.stride(column) / kParts;
    product.upcoming = weights_.at(point / kParts * w_.input_channels + channel, column) +
                       point % kParts * product.upcoming_count;
  }

  const Machine& machine_;
  const Routines& routines_;
  Multiply multiply_;
  const Windows& w_;
  const PackedMatrix& weights_;
  std::int64_t tiles_;
  std::int64_t panels_;
  int workers_;
  std::int64_t block_;
  std::int64_t depth_;
  std::int64_t input_stride_;
  std::int64_t weight_stride_;
  std::int64_t sum_stride_;
  std::atomic<bool> is_finite_ = true;
};

}  // namespace

bool winograd_pays(const Windows& windows) {
  const auto fits = [](const Slide& slide) {
    return slide.kernel == 3 && slide.stride == 1 && slide.dilation == 1;
  };
  if (!fits(windows.down) || !fits(windows.across) || windows.output_channels == 0) return false;
  // In multiply-adds for each pair of channels. The transforms' costs are measured ones.
  constexpr double kWeightTransform = 200;
  constexpr double kTileTransform = 450;
  const auto tiles = static_cast<double>(tiles_of(windows));
  const double transforms = kTileTransform / static_cast<double>(windows.output_channels) +
                            kTileTransform / static_cast<double>(windows.input_channels);
  const double cost =
      tiles * (kWinogradPoints + transforms) + kWeightTransform * (1 + tiles / kMostTiles);
  return cost <
         static_cast<double>(kTaps * windows.batch * windows.down.output * windows.across.output);
}

bool convolve_by_winograd(const Machine& machine, const Windows& windows,
                          const PackedMatrix& weights) {
  return Winograd(machine, windows, weights).run();
}

}  // namespace opbridge::cpu
