#include "layers/weights.h"

#include <algorithm>
#include <cstring>

namespace jax_xsmm {

Weights::Weights(const Backend& backend, Team& team, const Operand& source, Shape shape, std::optional<Format> format)
    : operand_(source), gate_stride_(source.in_panels || format ? RoundUp(shape.units, kPanel) : shape.units) {
  if (source.in_panels)
    ClearPadding(shape);
  else if (format && !source.compressed)
    PackPanels(backend, team, shape, *format);
}

Format Weights::FormatFor(const Backend& backend, Type compute, Index rows) {
  if (compute == Type::kF32) return Format::kF32;
  // Few rows wait for the weights to arrive, and can widen them meanwhile.
  return backend.dot_bf16 || rows <= 4 ? Format::kBf16Pairs : Format::kRoundedF32;
}

void Weights::PackPanels(const Backend& backend, Team& team, Shape shape, Format format) {
  constexpr Index kColumns = 16 * kPanel;
  const Index per_word = ElementsPerWord(format), pieces = CeilDiv(shape.units, kColumns);
  const Index panel_stride = (CeilDiv(shape.depth, per_word) | 1) * kPanel * per_word;
  panels_.emplace(shape.gates * gate_stride_ / kPanel * panel_stride, per_word == 1 ? Type::kF32 : Type::kBf16);
  const Operand source = operand_;
  operand_ = Operand::Panels(panels_->pointer(), panel_stride);
  team.For(shape.gates * pieces, [&](Index task) {
    const Index gate = task / pieces, unit = task % pieces * kColumns;
    backend.pack({source.From(gate * shape.units + unit, 0).data, std::min(kColumns, shape.units - unit), shape.depth,
                  source.outer_stride, source.depth_stride, format, true, From(gate, unit).data.as<char>(),
                  panel_stride * kWordBytes / per_word});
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

GradientSum::GradientSum(Pointer out, Index rows, Index columns, Index parts, bool single_pass)
    : out_(out),
      size_(rows * columns),
      columns_(columns),
      parts_(parts),
      first_is_out_(out.type == Type::kF32 || (single_pass && parts == 1)),
      sums_(out ? (parts - first_is_out_) * RoundUp(size_, kPanel) : 0) {}

Matrix GradientSum::Part(Index part) const {
  return {first_is_out_ && part == 0 ? out_ : sums_.pointer() + (part - first_is_out_) * RoundUp(size_, kPanel),
          columns_};
}

void GradientSum::Zero(Index part) const {
  if (out_) std::fill_n(Part(part).origin.as<float>(), size_, 0);
}

void GradientSum::Finish(const Backend& backend, Team& team) const {
  if (!out_ || (first_is_out_ && parts_ == 1)) return;
  constexpr Index kPiece = 8192;
  team.For(CeilDiv(size_, kPiece), [&](Index piece) {
    const Index first = piece * kPiece, count = std::min(kPiece, size_ - first);
    const Matrix total = Part(0).From(0, first);
    for (Index part = 1; part < parts_; ++part) {
      backend.combine(BinaryOp::kAdd, total, 1, Part(part).From(0, first), 1, 1, count);
    }
    if (!first_is_out_) backend.convert(total, {out_ + first}, 1, count);
  });
}

BiasSum::BiasSum(Pointer out, Index size, Index parts)
    : out_(out.as<float>()),
      size_(size),
      parts_(parts),
      sums_(out ? parts * RoundUp(size, kPanel) * sizeof(double) : 0, Type::kU8) {
  std::fill(Part(0), Part(parts), 0);
}

void BiasSum::Finish() const {
  if (!out_) return;
  for (Index part = 1; part < parts_; ++part) std::transform(Part(0), Part(1), Part(part), Part(0), std::plus());
  std::copy_n(Part(0), size_, out_);
}

}  // namespace jax_xsmm
