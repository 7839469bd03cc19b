#include "gemm/weights.h"

#include <algorithm>
#include <cstring>

#include "gemm/tuning.h"

namespace jax_xsmm {

Weights::Weights(const Backend& backend, Team& team, const Operand& source, Shape shape, std::optional<Format> format)
    : operand_(source),
      gate_stride_(source.in_panels || (format && !shape.together) ? RoundUp(shape.units, kPanel) : shape.units) {
  if (source.in_panels)
    ClearPadding(shape);
  else if (format && !source.compressed)
    PackPanels(backend, team, shape.together ? Shape{shape.depth, shape.gates * shape.units} : shape, *format);
}

Format Weights::FormatFor(const Backend& backend, Type compute, Index rows) {
  if (compute == Type::kF32) return Format::kF32;
  return backend.Find(DotKind::kBf16) || rows <= kWideningRows ? Format::kBf16Pairs : Format::kRoundedF32;
}

void Weights::PackPanels(const Backend& backend, Team& team, Shape shape, Format format) {
  const Index per_word = ElementsPerWord(format), pieces = CeilDiv(shape.units, kPackedColumns);
  const Index panel_stride = (CeilDiv(shape.depth, per_word) | 1) * kPanel * per_word;
  panels_.emplace(shape.gates * CeilDiv(shape.units, kPanel) * panel_stride, per_word == 1 ? Type::kF32 : Type::kBf16);
  const Operand source = operand_;
  operand_ = Operand::Panels(panels_->pointer(), panel_stride);
  // Where those pieces are fewer than the threads, the depth is cut too.
  const Index layers = CeilDiv(team.size(), std::max<Index>(shape.gates * pieces, 1));
  const Index deep = RoundUp(CeilDiv(std::max<Index>(shape.depth, 1), layers), kPackedAcross);
  team.For(shape.gates * pieces * CeilDiv(shape.depth, deep), [&](Index task) {
    const Index unit = task % pieces * kPackedColumns, gate = task / pieces % shape.gates;
    const Index begin = task / pieces / shape.gates * deep;
    backend.pack({source.From(gate * shape.units + unit, begin).data, std::min(kPackedColumns, shape.units - unit),
                  std::min(deep, shape.depth - begin), source.outer_stride, source.depth_stride, format, true,
                  From(gate, unit).From(0, begin).data.as<char>(), panel_stride * kWordBytes / per_word});
  });
}

// The row that pads an odd depth is multiplied by zero, which hides any value but infinity and NaN.
void Weights::ClearPadding(Shape shape) {
  if (operand_.data.type != Type::kBf16 || shape.depth % 2 == 0) return;
  const Index columns = shape.gates * gate_stride_;
  const auto padding = [&](Index column) -> uint16_t& {
    return operand_.From(column, shape.depth - 1).data.as<uint16_t>()[column % kPanel * 2 + 1];
  };
  for (Index column = 0; column < columns; ++column) {
    if ((padding(column) & 0x7F80) != 0x7F80) continue;
    if (!panels_) {
      const Index size = columns / kPanel * operand_.outer_stride;
      std::memcpy(panels_.emplace(size, Type::kBf16).as<void>(), operand_.data.data, size * sizeof(uint16_t));
      operand_.data = panels_->pointer();
    }
    padding(column) = 0;
  }
}

}  // namespace jax_xsmm
