#include "gemm/gradient_sums.h"

#include <algorithm>
#include <functional>

#include "gemm/tuning.h"

namespace jax_xsmm {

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

void GradientSum::AddRounds(const Backend& backend, Index part, Index rounds,
                            FunctionRef<void(Index, Matrix)> round) const {
  const Scratch later((rounds > 1) * size_);
  round(0, Part(part));
  for (Index index = 1; index < rounds; ++index) {
    round(index, {later.pointer(), columns_});
    backend.combine(BinaryOp::kAdd, Part(part), 1, {later.pointer()}, 1, 1, size_);
  }
}

void GradientSum::Finish(const Backend& backend, Team& team) const {
  if (!out_ || (first_is_out_ && parts_ == 1)) return;
  team.For(CeilDiv(size_, kSummedPiece), [&](Index piece) {
    const Index first = piece * kSummedPiece, count = std::min(kSummedPiece, size_ - first);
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
