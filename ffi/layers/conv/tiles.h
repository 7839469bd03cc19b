// The tiles of 4 x 4 outputs that Winograd's algorithm cuts a 3 x 3 convolution into.
#pragma once

#include <algorithm>
#include <span>

#include "layers/windows/geometry.h"

namespace jax_xsmm {

// Some outputs of one image.
struct Rectangle {
  Index image, row, column, rows, columns;
};

using TileList = std::span<const Index>;  // Indices, in rising order.

// The tiles of all images, in order. Those at the bottom and on the right may be smaller.
class Tiles {
 public:
  explicit Tiles(const Geometry& geometry)
      : height(geometry.axes[1]),
        width(geometry.axes[2]),
        down(CeilDiv(height.output, kTileSide)),
        across(CeilDiv(width.output, kTileSide)),
        count(geometry.batch * down * across) {}

  Rectangle operator[](Index index) const {
    const Index row = index / across % down * kTileSide, column = index % across * kTileSide;
    return {index / across / down, row, column, std::min(kTileSide, height.output - row),
            std::min(kTileSide, width.output - column)};
  }
  Index IndexOf(const Rectangle& tile) const {
    return (tile.image * down + tile.row / kTileSide) * across + tile.column / kTileSide;
  }
  Index FirstPixel(const Rectangle& outputs) const {
    return (outputs.image * height.output + outputs.row) * width.output + outputs.column;
  }

  // Only the pixels that these outputs read exist in it. The origin may lie outside the image.
  Square Inputs(const Rectangle& outputs, Pointer x, Index channels) const {
    // A window that runs backwards starts at its last place.
    const auto first = [](const Axis& axis, Index output) {
      return output - axis.padding + std::min<Index>(axis.dilation, 0) * 2;
    };
    const Index row = first(height, outputs.row), column = first(width, outputs.column);
    return {x.as<float>(),
            ((outputs.image * height.input + row) * width.input + column) * channels,
            width.input * channels,
            channels,
            -row,
            std::min(height.input - row, outputs.rows + 2),
            -column,
            std::min(width.input - column, outputs.columns + 2)};
  }
  Square Outputs(const Rectangle& outputs, Pointer y, Index channels) const {
    return {y.as<float>(),  FirstPixel(outputs) * channels, width.output * channels, channels, 0, outputs.rows, 0,
            outputs.columns};
  }

  // Calls the body for these tiles, with those that lie side by side joined.
  void ForEachRun(TileList list, FunctionRef<void(const Rectangle&)> body) const {
    for (size_t next = 0; next < list.size();) {
      Rectangle run = (*this)[list[next]];
      const Index room = width.output - run.column;
      for (++next; next < list.size() && list[next] == list[next - 1] + 1 && run.columns < room; ++next) {
        run.columns = std::min(run.columns + kTileSide, room);
      }
      body(run);
    }
  }

  const Axis height, width;
  const Index down, across, count;
};

}  // namespace jax_xsmm
