#include "layers/conv/chain.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "gemm/blocking.h"
#include "gemm/weights.h"
#include "layers/conv/tuning.h"

namespace jax_xsmm {
namespace {

// The rows that some of a layer's outputs read.
Range RowsRead(const Conv& layer, Range outputs) {
  const Axis& axis = layer.geometry.axes[1];
  const Index first = std::clamp<Index>(outputs.first * axis.stride - axis.padding, 0, axis.input);
  const Index last = (outputs.end - 1) * axis.stride + (axis.window - 1) * axis.dilation - axis.padding;
  return {first, outputs.size() ? std::clamp(last + 1, first, axis.input) : first};
}

// Stage i is the input of layer i, and the last is y. A band holds the rows of a stage that are being read.
class Run {
 public:
  Run(const Backend& backend, const Chain& chain, Pointer y)
      : backend_(backend), chain_(chain), layers_(chain.layers), last_(layers_.size()), y_(y), offsets_(last_ + 2) {
    while (band_rows_ < Height(last_) && Arrange(band_rows_ + 1) * kWordBytes <= L2Bytes() * kBandsShareOfL2)
      ++band_rows_;
    Arrange(band_rows_);
  }

  // Rows of y, counted through all the images.
  void Strip(Team& team, Range strip) const {
    const Scratch buffer(offsets_.back());
    std::vector<Range> held(last_ + 1), needed(last_ + 1);
    for (Index row = strip.first; row < strip.end; row += needed[last_].size()) {
      const Index image = row / Height(last_), top = row % Height(last_);
      if (top == 0) std::ranges::fill(held, Range{});
      needed[last_] = {top, top + EvenPiece(std::min(strip.end - row, Height(last_) - top), band_rows_)};
      for (Index stage = last_; stage > 0; --stage) needed[stage - 1] = RowsRead(layers_[stage - 1], needed[stage]);
      Pointer inputs;
      for (Index stage = 0; stage <= last_; ++stage) {
        const Index size = RowSize(stage), first = image * Height(stage) + needed[stage].first;
        const Pointer band =
            IsBuffered(stage) ? buffer.pointer() + offsets_[stage] : (stage ? y_ : layers_[0].x) + first * size;
        const Index kept = IsBuffered(stage) ? Slide(band, size, held[stage], needed[stage]) : 0;
        const Range fresh{needed[stage].first + kept, needed[stage].end};
        if (stage > 0 && fresh.size())
          Convolve(team, stage - 1, image, inputs, needed[stage - 1], fresh, band + kept * size);
        if (stage == 0 && chain_.x_in_planes) {
          backend_.transpose(Planes(layers_[0].x, 0, image, fresh), {band + kept * size, Channels(0)}, Channels(0),
                             fresh.size() * Width(0));
        }
        inputs = band, held[stage] = needed[stage];
      }
      if (!chain_.y_in_planes) continue;
      backend_.transpose({inputs, Channels(last_)}, Planes(y_, last_, image, needed[last_]),
                         needed[last_].size() * Width(last_), Channels(last_));
    }
  }

  Index Height(Index stage) const { return Extent(stage, 1); }

 private:
  Index Extent(Index stage, int axis) const {
    return stage ? layers_[stage - 1].geometry.axes[axis].output : layers_[0].geometry.axes[axis].input;
  }
  Index Width(Index stage) const { return Extent(stage, 2); }
  Index Channels(Index stage) const {
    return stage ? layers_[stage - 1].groups * layers_[stage - 1].outputs : layers_[0].groups * layers_[0].inputs;
  }
  Index RowSize(Index stage) const { return Width(stage) * Channels(stage); }
  bool IsBuffered(Index stage) const { return stage == 0 ? chain_.x_in_planes : stage < last_ || chain_.y_in_planes; }

  Matrix Planes(Pointer images, Index stage, Index image, Range rows) const {
    return {images + image * Height(stage) * RowSize(stage) + rows.first * Width(stage), Height(stage) * Width(stage)};
  }

  // Lays out the bands for this many rows of y, and gives their size.
  Index Arrange(Index rows) {
    for (Index stage = last_; stage >= 0; --stage) {
      offsets_[stage + 1] = IsBuffered(stage) * RoundUp(rows * RowSize(stage), kPanel);
      if (stage == 0) break;
      const Axis& axis = layers_[stage - 1].geometry.axes[1];
      rows = std::min(axis.input, (rows - 1) * axis.stride + (axis.window - 1) * axis.dilation + 1);
    }
    for (Index stage = 0; stage <= last_; ++stage) offsets_[stage + 1] += offsets_[stage];
    return offsets_.back();
  }

  // Moves the rows that are needed again to the front of a band, and counts them.
  static Index Slide(Pointer band, Index size, Range held, Range needed) {
    const Index kept = std::min(held.end, needed.end) - needed.first;
    if (kept <= 0 || needed.first < held.first) return 0;
    std::memmove(band.data, (band + (needed.first - held.first) * size).data, kept * size * kWordBytes);
    return kept;
  }

  // Some rows of a layer's outputs, as a layer of their own.
  void Convolve(Team& team, Index index, Index image, Pointer band, Range held, Range rows, Pointer to) const {
    Conv part = layers_[index];
    const Range read = RowsRead(part, rows);
    Axis& axis = part.geometry.axes[1];
    part.epilogue = part.epilogue.From((image * axis.output + rows.first) * Width(index + 1), 0);
    part.x = band + (read.first - held.first) * RowSize(index), part.geometry.batch = 1;
    axis.input = read.size(), axis.output = rows.size(), axis.padding += read.first - rows.first * axis.stride;
    ConvForward(backend_, team, part, to);
  }

  const Backend& backend_;
  const Chain& chain_;
  const std::span<const Conv> layers_;
  const Index last_;
  const Pointer y_;
  std::vector<Index> offsets_;  // Of each band in a strip's buffer, and then its size.
  Index band_rows_ = 1;
};

// Packs the weights of the layers from this one on, and goes on with them. Scratch memory is freed in reverse order.
void WithPanels(const Backend& backend, Team& team, std::span<Conv> layers, FunctionRef<void()> body) {
  if (layers.empty()) return body();
  Conv& layer = layers.front();
  if (!layer.MayHavePanels(Type::kF32)) return WithPanels(backend, team, layers.subspan(1), body);
  const Weights weights(backend, team, Operand::ByColumns({layer.kernel, layer.outputs}),
                        {layer.geometry.places() * layer.inputs, layer.outputs}, Format::kF32);
  layer.panels = weights.From(0, 0);
  WithPanels(backend, team, layers.subspan(1), body);
}

}  // namespace

void ChainForward(const Backend& backend, Team& team, const Chain& chain, Pointer y) {
  std::vector<Conv> layers(chain.layers.begin(), chain.layers.end());
  WithPanels(backend, team, layers, [&] {
    const Chain packed{layers, chain.x_in_planes, chain.y_in_planes};
    const Run run(backend, packed, y);
    const Index batch = layers[0].geometry.batch, rows = batch * run.Height(layers.size());
    // Where it adds no border, there are several strips for each thread, since cores seldom run at one speed.
    const Index whole_rounds = std::clamp<Index>(batch / team.size(), 1, kStripsPerThread);
    const Index strips = std::clamp<Index>(rows / kLeastStripRows, 1, whole_rounds * team.size());
    team.Split(strips, [&](Index strip, Team& share) {
      run.Strip(share, {rows * strip / strips, rows * (strip + 1) / strips});
    });
  });
}

void TransposeImages(const Backend& backend, Team& team, Pointer from, Pointer to, Index batch, Index rows,
                     Index columns) {
  const Index height = EvenPiece(rows, kTransposedSide, kPanel), width = EvenPiece(columns, kTransposedSide, kPanel);
  const Index down = CeilDiv(rows, height), across = CeilDiv(columns, width);
  team.For(batch * down * across, [&](Index task) {
    const Index image = task / across / down * rows * columns, row = task / across % down * height,
                column = task % across * width;
    backend.transpose(Matrix{from + image, columns}.From(row, column), Matrix{to + image, rows}.From(column, row),
                      std::min(height, rows - row), std::min(width, columns - column));
  });
}

}  // namespace jax_xsmm
