// F(4 x 4, 3 x 3): each tile of 4 x 4 outputs takes one product at each of 36 points, in place of 144.
#include <algorithm>
#include <cstdlib>

#include "gemm/blocking.h"
#include "layers/conv/methods.h"

namespace jax_xsmm {
namespace {

constexpr Index kSide = 4, kPoints = 36;

// The tiles of all images, in order.
class Tiles {
 public:
  explicit Tiles(const Geometry& geometry)
      : height_(geometry.axes[1]),
        width_(geometry.axes[2]),
        down_(CeilDiv(height_.output, kSide)),
        across_(CeilDiv(width_.output, kSide)),
        count_(geometry.batch * down_ * across_) {}

  Index count() const { return count_; }

  struct Tile {
    Index image, row, column;  // Of its first output.
  };
  Tile operator[](Index index) const {
    return {index / across_ / down_, index / across_ % down_ * kSide, index % across_ * kSide};
  }

  Square Inputs(const Tile& tile, Pointer x, Index channels) const {
    // A window that runs backwards starts at its last place.
    const auto first = [](const Axis& axis, Index output) {
      return output - axis.padding + std::min<Index>(axis.dilation, 0) * 2;
    };
    return Clipped(x, channels, tile.image, first(height_, tile.row), first(width_, tile.column), height_.input,
                   width_.input);
  }
  Square Outputs(const Tile& tile, Pointer y, Index channels) const {
    return Clipped(y, channels, tile.image, tile.row, tile.column, height_.output, width_.output);
  }

  // Calls body(first pixel, pixels) for the lines of outputs that these tiles cover.
  void ForEachLine(Index first, Index end, FunctionRef<void(Index, Index)> body) const {
    for (Index count; first < end; first += count) {
      const Tile tile = (*this)[first];
      count = std::min(end - first, across_ - tile.column / kSide);
      const Index pixel = (tile.image * height_.output + tile.row) * width_.output + tile.column;
      const Index rows = std::min(kSide, height_.output - tile.row),
                  columns = std::min(count * kSide, width_.output - tile.column);
      const Index lines = columns == width_.output ? 1 : rows;
      for (Index line = 0; line < lines; ++line) body(pixel + line * width_.output, rows * columns / lines);
    }
  }

 private:
  // The origin may lie outside the image.
  static Square Clipped(Pointer images, Index channels, Index image, Index row, Index column, Index height,
                        Index width) {
    return {images.as<float>(),
            ((image * height + row) * width + column) * channels,
            width * channels,
            channels,
            -row,
            height - row,
            -column,
            width - column};
  }

  const Axis height_, width_;
  const Index down_, across_, count_;
};

// [tiles, points, channels]
class Points {
 public:
  Points(Index tiles, Index channels)
      : point_stride_(RoundUp(channels, kPanel)),
        stride_(PaddedStride(kPoints * point_stride_)),
        buffer_(tiles * stride_) {}

  Square OfTile(Index tile) const { return {buffer_.as(), tile * stride_, 6 * point_stride_, point_stride_}; }
  Matrix AtPoint(Index point) const { return {buffer_.pointer() + point * point_stride_, stride_}; }

 private:
  const Index point_stride_, stride_;
  const Scratch buffer_;
};

// How many tiles stay in cache, or at least pay for a pass over the weights.
Index BlockTiles(const Sweep& sweep) {
  const Index least = kPoints * sweep.inputs * sweep.outputs * kWordBytes > L2Bytes() ? 48 : 24;
  return std::clamp<Index>(L2Bytes() / 2 / (kPoints * (sweep.inputs + sweep.outputs) * kWordBytes), least, 96);
}

// [points, panels, inputs, kPanel]
class PointWeights {
 public:
  PointWeights(const Backend& backend, Team& team, const Sweep& sweep)
      : panel_stride_(sweep.inputs * kPanel),
        point_stride_(PaddedStride(CeilDiv(sweep.outputs, kPanel) * panel_stride_)),
        buffer_(kPoints * point_stride_) {
    constexpr Index kRows = 64, kPlaceStride = (kRows + 1) * kPanel;
    const Index pieces = CeilDiv(sweep.inputs, kRows);
    const bool backwards = sweep.geometry.axes[2].dilation < 0;
    team.For(CeilDiv(sweep.outputs, kPanel) * pieces, [&](Index task) {
      const Index panel = task / pieces, row = task % pieces * kRows, rows = std::min(kRows, sweep.inputs - row);
      const Index columns = std::min(kPanel, sweep.outputs - panel * kPanel);
      const Scratch places(9 * kPlaceStride);
      if (columns < kPanel) std::fill_n(places.as(), 9 * kPlaceStride, 0);
      for (Index place = 0; place < 9; ++place) {
        const Operand from = sweep.KernelAt(backwards ? 8 - place : place, 0).From(panel * kPanel, row);
        backend.pack({from.data, columns, rows, from.outer_stride, from.depth_stride, Format::kF32, true,
                      (places.pointer() + place * kPlaceStride).as<char>(), 0});
      }
      backend.windows.winograd(Winograd::kKernel, {places.as(), 0, 3 * kPlaceStride, kPlaceStride},
                               {buffer_.as(), panel * panel_stride_ + row * kPanel, 6 * point_stride_, point_stride_},
                               rows * kPanel);
    });
  }

  Operand operator[](Index point) const {
    return Operand::Panels(buffer_.pointer() + point * point_stride_, panel_stride_);
  }

 private:
  const Index panel_stride_, point_stride_;
  const Scratch buffer_;
};

void Convolve(const Backend& backend, Team& team, const Sweep& sweep, const ConvOutput& output) {
  const Tiles tiles(sweep.geometry);
  const PointWeights weights(backend, team, sweep);
  const Index block = EvenPiece(tiles.count(), BlockTiles(sweep));
  team.Split(CeilDiv(tiles.count(), block), [&](Index index, Team& share) {
    const Index first = index * block, count = std::min(block, tiles.count() - first);
    const Points x(count, sweep.inputs), y(count, sweep.outputs);
    share.For(count, [&](Index tile) {
      backend.windows.winograd(Winograd::kInput, tiles.Inputs(tiles[first + tile], sweep.x, sweep.inputs),
                               x.OfTile(tile), sweep.inputs);
    });
    share.For(kPoints, [&](Index point) {
      Team alone;
      Multiply(backend, alone,
               {count, sweep.outputs, sweep.inputs, 1, Type::kF32, Operand::ByRows(x.AtPoint(point)), weights[point],
                y.AtPoint(point)});
    });
    constexpr Index kTogether = 8;  // Tiles whose outputs are still in the first cache when they are activated.
    share.For(CeilDiv(count, kTogether), [&](Index piece) {
      const Index begin = piece * kTogether, end = std::min(count, begin + kTogether);
      for (Index tile = begin; tile < end; ++tile) {
        backend.windows.winograd(Winograd::kOutput, y.OfTile(tile),
                                 tiles.Outputs(tiles[first + tile], output.y, sweep.outputs), sweep.outputs);
      }
      tiles.ForEachLine(first + begin, first + end, [&](Index pixel, Index pixels) {
        output.Activate(backend, {output.At(pixel), 0, 0, pixels, sweep.outputs}, pixel);
      });
    });
  });
}

// Each thread sums a gradient of its own while that is small. Otherwise threads share the points.
void KernelGradient(const Backend& backend, Team& team, const Sweep& sweep, Pointer dz, Pointer dkernel) {
  const Tiles tiles(sweep.geometry);
  const Index size = sweep.inputs * sweep.outputs, point_stride = PaddedStride(size);
  const bool small = kPoints * size * kWordBytes <= 2 * L2Bytes();
  const Index parts = small ? PartsWithSums(std::clamp<Index>(tiles.count() / 16, 1, team.size()), kPoints * size) : 1;
  const Scratch all_sums(parts * kPoints * point_stride);
  const GradientSum total(dkernel, 9 * sweep.inputs, sweep.outputs, parts);
  team.Split(parts, [&](Index part, Team& share) {
    const Index begin = tiles.count() * part / parts, end = tiles.count() * (part + 1) / parts;
    const Index block = EvenPiece(end - begin, small ? BlockTiles(sweep) : 128);
    const Points x(block, sweep.inputs), y(block, sweep.outputs);
    const Pointer sums = all_sums.pointer() + part * kPoints * point_stride;
    for (Index first = begin; first < end; first += block) {
      const Index count = std::min(block, end - first);
      share.For(count, [&](Index index) {
        const Tiles::Tile tile = tiles[first + index];
        backend.windows.winograd(Winograd::kInput, tiles.Inputs(tile, sweep.x, sweep.inputs), x.OfTile(index),
                                 sweep.inputs);
        backend.windows.winograd(Winograd::kOutputGradient, tiles.Outputs(tile, dz, sweep.outputs), y.OfTile(index),
                                 sweep.outputs);
      });
      share.For(kPoints, [&](Index point) {
        Team alone;
        Multiply(backend, alone,
                 {sweep.inputs,
                  sweep.outputs,
                  count,
                  1,
                  Type::kF32,
                  Operand::ByColumns(x.AtPoint(point)),
                  Operand::ByColumns(y.AtPoint(point)),
                  {sums + point * point_stride, sweep.outputs},
                  first == begin ? Start::kZero : Start::kAdd});
      });
    }
    constexpr Index kPiece = 1024;
    share.For(CeilDiv(size, kPiece), [&](Index piece) {
      backend.windows.winograd(Winograd::kKernelGradient,
                               {sums.as<float>(), piece * kPiece, 6 * point_stride, point_stride},
                               {total.Part(part).origin.as<float>(), piece * kPiece, 3 * size, size},
                               std::min(kPiece, size - piece * kPiece));
    });
  });
  total.Finish(backend, team);
}

}  // namespace

bool WinogradPays(const Sweep& sweep) {
  const Geometry& geometry = sweep.geometry;
  const Axis& depth = geometry.axes[0];
  const auto fits = [](const Axis& axis) {
    return axis.window == 3 && axis.stride == 1 && std::abs(axis.dilation) == 1 && axis.input_dilation == 1;
  };
  if (depth.input != 1 || depth.output != 1 || depth.window != 1 || depth.padding != 0) return false;
  if (!fits(geometry.axes[1]) || !fits(geometry.axes[2]) || sweep.groups != 1 || geometry.inputs() == 0) return false;
  if (sweep.inputs == 0 || sweep.outputs == 0) return false;
  // In multiply-adds: transforming one channel of one point, and one weight, and gathering one element of a patch.
  constexpr double kTransform = 12, kWeight = 32, kGather = 3;
  const double inputs = sweep.inputs, outputs = RoundUp(sweep.outputs, kPanel), tiles = Tiles(geometry).count();
  const double per_point =
      (tiles + kWeight) * inputs * outputs + tiles * kTransform * (RoundUp(sweep.inputs, kPanel) + outputs);
  return kPoints * per_point < 9.0 * geometry.outputs() * inputs * (outputs + kGather);
}

constinit const Method kWinograd = {Convolve, KernelGradient};

}  // namespace jax_xsmm
