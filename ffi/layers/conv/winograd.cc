// F(4 x 4, 3 x 3): each tile of 4 x 4 outputs takes one product at each of 36 points, in place of 144.
#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "gemm/blocking.h"
#include "layers/conv/guard.h"
#include "layers/conv/phases.h"

namespace jax_xsmm {
namespace {

constexpr Index kPoints = 36;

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
  const Index least =
      kPoints * sweep.inputs * sweep.outputs * kWordBytes > L2Bytes() ? kLeastTilesOfLargeWeights : kLeastTiles;
  return std::clamp<Index>(L2Bytes() / 2 / (kPoints * (sweep.inputs + sweep.outputs) * kWordBytes), least, kMostTiles);
}

// [points, panels, inputs, kPanel]
class PointWeights {
 public:
  PointWeights(const Backend& backend, Team& team, const Sweep& sweep)
      : panel_stride_(sweep.inputs * kPanel),
        point_stride_(PaddedStride(CeilDiv(sweep.outputs, kPanel) * panel_stride_)),
        buffer_(kPoints * point_stride_) {
    constexpr Index kRows = 64, kPlaceStride = (kRows + 1) * kPanel;
    const Index piece = EvenPiece(sweep.inputs, kRows), pieces = CeilDiv(sweep.inputs, piece);
    const bool backwards = sweep.geometry.axes[2].dilation < 0;
    std::vector<Index> runs(CeilDiv(sweep.outputs, kPanel) * pieces);
    team.For(runs.size(), [&](Index task) {
      const Index panel = task / pieces, row = task % pieces * piece, rows = std::min(piece, sweep.inputs - row);
      const Index columns = std::min(kPanel, sweep.outputs - panel * kPanel);
      const Scratch places(9 * kPlaceStride);
      if (columns < kPanel) std::fill_n(places.as(), 9 * kPlaceStride, 0);
      float magnitudes[9][kPanel];
      for (Index place = 0; place < 9; ++place) {
        const Operand from = sweep.KernelAt(backwards ? 8 - place : place, 0).From(panel * kPanel, row);
        backend.pack({from.data, columns, rows, from.outer_stride, from.depth_stride, Format::kF32, true,
                      (places.pointer() + place * kPlaceStride).as<char>(), 0});
        backend.guard.sum_magnitudes(places.as() + place * kPlaceStride, rows, magnitudes[place]);
      }
      runs[task] = SafeRun(sweep.inputs, magnitudes);
      backend.windows.winograd(Winograd::kKernel, {places.as(), 0, 3 * kPlaceStride, kPlaceStride},
                               {buffer_.as(), panel * panel_stride_ + row * kPanel, 6 * point_stride_, point_stride_},
                               rows * kPanel);
    });
    safe_run_ = std::ranges::min(runs);
  }

  Index safe_run() const { return safe_run_; }
  Operand operator[](Index point) const {
    return Operand::Panels(buffer_.pointer() + point * point_stride_, panel_stride_);
  }

 private:
  const Index panel_stride_, point_stride_;
  const Scratch buffer_;
  Index safe_run_;
};

void TransformTiles(const Backend& backend, Team& team, const Sweep& sweep, const PointWeights& weights, TileList list,
                    const ConvOutput& output) {
  const Tiles tiles(sweep.geometry);
  const Index all = list.size(), block = EvenPiece(all, BlockTiles(sweep));
  const Index run = EvenPiece(sweep.inputs, weights.safe_run());
  team.Split(CeilDiv(all, block), [&](Index index, Team& share) {
    const Index count = std::min(block, all - index * block);
    const TileList own = list.subspan(index * block, count);
    const Points x(count, sweep.inputs), y(count, sweep.outputs);
    share.For(count, [&](Index tile) {
      backend.windows.winograd(Winograd::kInput, tiles.Inputs(tiles[own[tile]], sweep.x, sweep.inputs), x.OfTile(tile),
                               sweep.inputs);
    });
    share.For(kPoints, [&](Index point) {
      Team alone;
      Multiply(backend, alone,
               {.rows = count,
                .columns = sweep.outputs,
                .depth = sweep.inputs,
                .compute = Type::kF32,
                .a = Operand::ByRows(x.AtPoint(point)),
                .b = weights[point],
                .out = y.AtPoint(point),
                .run = run});
    });
    share.For(CeilDiv(count, kFinishedTiles), [&](Index piece) {
      const Index begin = piece * kFinishedTiles, end = std::min(count, begin + kFinishedTiles);
      for (Index tile = begin; tile < end; ++tile) {
        backend.windows.winograd(Winograd::kOutput, y.OfTile(tile),
                                 tiles.Outputs(tiles[own[tile]], output.y, sweep.outputs), sweep.outputs);
      }
      tiles.ForEachRun(own.subspan(begin, end - begin), [&](const Rectangle& done) {
        const Index lines = done.columns == tiles.width.output ? 1 : done.rows;
        for (Index line = 0; line < lines; ++line) {
          const Index pixel = tiles.FirstPixel(done) + line * tiles.width.output;
          output.Apply(backend, {output.At(pixel), 0, 0, done.rows * done.columns / lines, sweep.outputs}, pixel);
        }
      });
    });
  });
}

void Convolve(const Backend& backend, Team& team, const Sweep& sweep, const ConvOutput& output) {
  if (HasExactTap(sweep)) return kByPhases.convolve(backend, team, sweep, output);
  const auto [transformed, direct] = SortTiles(backend, team, sweep);
  if (!transformed.empty()) {
    const PointWeights weights(backend, team, sweep);
    weights.safe_run() ? TransformTiles(backend, team, sweep, weights, transformed, output)
                       : ConvolveTiles(backend, team, sweep, transformed, output);
  }
  if (!direct.empty()) ConvolveTiles(backend, team, sweep, direct, output);
}

// Sums the gradient at the points, over some tiles.
void SumPoints(const Backend& backend, Team& team, const Sweep& sweep, Pointer dz, Index begin, Index end, Index most,
               Matrix sums) {
  const Tiles tiles(sweep.geometry);
  const Index block = EvenPiece(end - begin, most);
  const Points x(block, sweep.inputs), y(block, sweep.outputs);
  for (Index first = begin; first < end; first += block) {
    const Index count = std::min(block, end - first);
    team.For(count, [&](Index index) {
      const Rectangle tile = tiles[first + index];
      backend.windows.winograd(Winograd::kInput, tiles.Inputs(tile, sweep.x, sweep.inputs), x.OfTile(index),
                               sweep.inputs);
      backend.windows.winograd(Winograd::kOutputGradient, tiles.Outputs(tile, dz, sweep.outputs), y.OfTile(index),
                               sweep.outputs);
    });
    team.For(kPoints, [&](Index point) {
      Team alone;
      Multiply(backend, alone,
               {sweep.inputs,
                sweep.outputs,
                count,
                1,
                Type::kF32,
                Operand::ByColumns(x.AtPoint(point)),
                Operand::ByColumns(y.AtPoint(point)),
                {sums.Row(point), sweep.outputs},
                first == begin ? Start::kZero : Start::kAdd});
    });
  }
}

// Returns whether it is finite. Each thread sums a gradient of its own while that is small. Otherwise threads share
// the points.
bool TransformedGradient(const Backend& backend, Team& team, const Sweep& sweep, Pointer dz, Pointer dkernel) {
  const Index tiles = Tiles(sweep.geometry).count, size = sweep.inputs * sweep.outputs,
              point_stride = PaddedStride(size);
  const bool small = kPoints * size * kWordBytes <= 2 * L2Bytes();
  const Index parts =
      small ? PartsWithSums(std::clamp<Index>(tiles / kLeastPartTiles, 1, team.size()), kPoints * size) : 1;
  const Index rounds = Rounds(tiles * kTileSide * kTileSide, parts), shares = parts * rounds;
  const Scratch all_sums(parts * kPoints * point_stride);
  const GradientSum total(dkernel, 9 * sweep.inputs, sweep.outputs, parts);
  std::atomic<bool> finite = true;
  team.Split(parts, [&](Index part, Team& own) {
    const Matrix points{all_sums.pointer() + part * kPoints * point_stride, point_stride};
    const auto write = [&](Index round, Matrix sums) {
      const Index share = part * rounds + round;
      SumPoints(backend, own, sweep, dz, tiles * share / shares, tiles * (share + 1) / shares,
                small ? BlockTiles(sweep) : kGradientTilesOfLargeWeights, points);
      own.For(CeilDiv(size, kTransformedPiece), [&](Index piece) {
        float* const places = sums.origin.as<float>() + piece * kTransformedPiece;
        const Index count = std::min(kTransformedPiece, size - piece * kTransformedPiece);
        backend.windows.winograd(Winograd::kKernelGradient,
                                 {points.origin.as<float>(), piece * kTransformedPiece, 6 * point_stride, point_stride},
                                 {places, 0, 3 * size, size}, count);
        for (Index place = 0; place < 9; ++place) {
          if (!backend.guard.are_finite(places + place * size, count)) finite = false;
        }
      });
    };
    total.AddRounds(backend, part, rounds, write);
  });
  total.Finish(backend, team);
  return finite;
}

// Its error is relative to whole channels either way, so there is no need to sort the tiles.
void KernelGradient(const Backend& backend, Team& team, const Sweep& sweep, Pointer dz, Pointer dkernel) {
  if (HasWholeGradient(backend, sweep, dz) || !TransformedGradient(backend, team, sweep, dz, dkernel)) {
    kByPhases.kernel_gradient(backend, team, sweep, dz, dkernel);
  }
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
  const double inputs = sweep.inputs, outputs = RoundUp(sweep.outputs, kPanel), tiles = Tiles(geometry).count;
  const double per_point = (tiles + kWeightTransformCost) * inputs * outputs +
                           tiles * kTransformCost * (RoundUp(sweep.inputs, kPanel) + outputs);
  return kPoints * per_point < 9.0 * geometry.outputs() * inputs * (outputs + kGatherCost);
}

constinit const Method kWinograd = {Convolve, KernelGradient};

}  // namespace jax_xsmm
