#include "gemm/compressed_kernel.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

namespace jax_xsmm {

CompressedKernel::CompressedKernel(const Backend& backend, Team& team, Index rows, Index columns, const uint16_t* masks,
                                   const uint16_t* values, Index count)
    : backend_(backend),
      rows_(rows),
      spans_(CeilDiv(rows, kSpan)),
      count_(count),
      masks_(masks),
      values_(values),
      starts_((CeilDiv(columns, kPanel) * spans_ + 1) * sizeof(Index), Type::kU8) {
  const Index panels = CeilDiv(columns, kPanel);
  Index* const starts = starts_.as<Index>();
  starts[0] = 0;
  team.For(panels, [&](Index panel) {
    for (Index span = 0; span < spans_; ++span) {
      const Index row = span * kSpan;
      starts[1 + panel * spans_ + span] = backend.count_bits(masks + panel * rows + row, std::min(kSpan, rows - row));
    }
  });
  const Index marked = *(std::partial_sum(starts, starts + panels * spans_ + 1, starts) - 1);
  if (marked != count) {
    throw std::invalid_argument("the mask of the compressed kernel marks " + std::to_string(marked) +
                                " values, but it holds " + std::to_string(count));
  }
}

Index CompressedKernel::ValuesBefore(Index panel, Index row) const {
  const Index span = row / kSpan, rest = row % kSpan, noted = starts_.as<Index>()[panel * spans_ + span];
  return rest ? noted + backend_.count_bits(masks_ + panel * rows_ + span * kSpan, rest) : noted;
}

void CompressedKernel::Expand(Index panel, Index row, Index rows, uint16_t* to) const {
  const uint16_t* masks = masks_ + panel * rows_ + row;
  const Index first = ValuesBefore(panel, row), end = ValuesBefore(panel, row + rows);
  // Several panels are read in turns, in pieces too short for the hardware to fetch ahead.
  Fetch(masks + rows, rows * sizeof *masks), Fetch(values_ + end, (end - first) * sizeof *values_);
  if (end + 2 * kPanel <= count_) return backend_.expand(masks, rows, values_ + first, to);
  std::vector<uint16_t> padded(end - first + 2 * kPanel);
  std::copy(values_ + first, values_ + end, padded.begin());
  backend_.expand(masks, rows, padded.data(), to);
}

void CompressedKernel::PackBlock(const Pack& block, Index outer, Index depth) const {
  const bool transposed = block.depth_stride == 1;
  const Index first_row = transposed ? outer : depth, first_panel = (transposed ? depth : outer) / kPanel;
  const Index rows = transposed ? block.outer : block.depth, columns = transposed ? block.depth : block.outer;
  const Index per_word = ElementsPerWord(block.format);
  for (Index column = 0; column < columns; column += kPanel) {
    const Index panel = first_panel + column / kPanel, width = std::min(kPanel, columns - column);
    for (Index row = 0; row < rows; row += kSpan) {
      const Index height = std::min(kSpan, rows - row);
      Pack piece = block;
      piece.to += (transposed ? row : column) / kPanel * block.to_stride +
                  (transposed ? column : row) / per_word * kPanelRowBytes;
      alignas(64) uint16_t expanded[kSpan * kPanel];
      Expand(panel, first_row + row, height, expanded);
      piece.from = {expanded, Type::kBf16};
      piece.outer = transposed ? height : width;
      piece.depth = transposed ? width : height;
      backend_.pack(piece);
    }
  }
}

}  // namespace jax_xsmm
