#include "layers/gemm.h"

#include <algorithm>
#include <cstring>

#include "base/scratch.h"
#include "layers/blocking.h"
#include "layers/compressed_kernel.h"

namespace jax_xsmm {
namespace {

constexpr Index kFew = 4;         // Rows or columns for which inner products beat tiles.
constexpr Index kLongSum = 4096;  // Beyond this depth, blocks are summed apart to limit rounding.

// A kernel and the formats that it reads.
struct Engine {
  Format a, b;
  DotKernel dot;
  bool inner = false;
};

Engine ChooseEngine(const Backend& backend, const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  if (gemm.compute == Type::kS32) {
    const Format format = backend.integer_format;
    return {format, ShiftOfB(backend, a.data.type, b.data.type) ? Format::kFlippedBytes : format,
            a.data.type == Type::kU8 ? backend.dot_unsigned_by_signed : backend.dot_signed_by_unsigned};
  }
  const bool bf16 = gemm.compute == Type::kBf16;
  const Format wide = bf16 ? Format::kRoundedF32 : Format::kF32, pairs = Format::kBf16Pairs;
  if (b.in_panels) {
    if (b.data.type == Type::kF32) return {wide, Format::kF32, backend.dot_f32};
    return bf16 && backend.dot_bf16 ? Engine{pairs, pairs, backend.dot_bf16}
                                    : Engine{wide, pairs, backend.dot_f32_by_bf16};
  }
  if (b.compressed && gemm.rows <= 4 * kFew) return {wide, Format::kF32, backend.dot_f32};
  const bool thin = (gemm.columns <= kFew && a.depth_stride == 1) || (gemm.rows <= kFew && b.depth_stride == 1);
  if (thin && gemm.depth >= 32 && !b.compressed) {
    return bf16 ? Engine{pairs, pairs, backend.inner_bf16, true} : Engine{wide, wide, backend.inner_f32, true};
  }
  return bf16 && backend.dot_bf16 ? Engine{pairs, pairs, backend.dot_bf16} : Engine{wide, wide, backend.dot_f32};
}

// Whether the elements are words of this format as they lie in memory.
bool HasFormat(Type type, Format format) {
  return type == Type::kF32 ? format == Format::kF32
                            : format == (type == Type::kBf16 ? Format::kBf16Pairs : Format::kBytes);
}

// A product with its kernel and its plan.
class Product {
 public:
  Product(const Backend& backend, const Gemm& gemm, int threads)
      : backend_(backend),
        gemm_(gemm),
        engine_(ChooseEngine(backend, gemm)),
        packs_a_(!IsReadableAsRows(gemm.a, engine_.a)),
        right_(ChooseRightSide()),
        plan_(PlanProduct({gemm.rows, gemm.columns, gemm.depth, gemm.batch, packs_a_, right_,
                           engine_.inner || (gemm.b.depth_stride == 1 && gemm.b.outer_stride != 1),
                           kWordBytes / ElementsPerWord(engine_.b)},
                          threads, L2Bytes())) {}

  Index tasks() const { return plan_.row_tasks * plan_.column_tasks; }

  void Run(Index task) const {
    const Index first_row = task / plan_.column_tasks * plan_.task_rows;
    const Index first_column = task % plan_.column_tasks * plan_.task_columns;
    const Index end_row = std::min(gemm_.rows, first_row + plan_.task_rows);
    const Index end_column = std::min(gemm_.columns, first_column + plan_.task_columns);

    // What is packed of a, and sums that are not yet in the output's type, are kept only if a later block needs them.
    const bool keeps_a = end_column - first_column > plan_.block_columns;
    const bool keeps_sums = gemm_.depth > plan_.block_depth || gemm_.batch > plan_.block_batch;
    const bool sums_in_out = SizeOf(gemm_.out.origin.type) == kWordBytes;
    const Index a_row = plan_.block_batch * RowBytes(engine_.a);
    const Index sums_stride = PaddedStride(keeps_sums ? plan_.task_columns : plan_.block_columns);
    const Scratch a_buffer(packs_a_ * (keeps_a ? plan_.task_rows : plan_.block_rows) * a_row, Type::kU8);
    const Scratch b_buffer(IsBuffered() * plan_.block_batch * BlockBytesOfB(), Type::kU8);
    const Scratch sums_buffer(!sums_in_out * (keeps_sums ? plan_.task_rows : plan_.block_rows) * sums_stride);

    Depth depth = DepthFrom(0, 0);
    for (bool last = false; !last;) {
      const Depth next = depth.end < gemm_.depth && gemm_.batch ? DepthFrom(depth.entry, depth.end)
                                                                : DepthFrom(depth.entry + depth.entries, 0);
      last = next.entries == 0 || gemm_.depth == 0;
      Dot dot{};
      dot.words = CeilDiv(depth.size(), ElementsPerWord(engine_.b));
      dot.batch = depth.entries;
      dot.start = depth.entry == 0 && depth.begin == 0                                 ? gemm_.start
                  : gemm_.start == Start::kAdd || gemm_.depth * gemm_.batch > kLongSum ? Start::kAdd
                                                                                       : Start::kResume;
      for (Index column = first_column; column < end_column; column += plan_.block_columns) {
        dot.columns = std::min(plan_.block_columns, end_column - column);
        PrepareB(column, depth, b_buffer.as<char>(), dot);
        if (right_ == RightSide::kPanels) {
          const bool wraps = column + dot.columns == end_column;
          const Operand ahead =
              wraps ? gemm_.b.From(first_column, next.begin) : gemm_.b.From(column + dot.columns, depth.begin);
          dot.next_b = wraps && last ? nullptr : ahead.data.as<char>();
        }
        for (Index row = first_row; row < end_row; row += plan_.block_rows) {
          dot.rows = std::min(plan_.block_rows, end_row - row);
          PrepareA(row, depth, a_buffer.as<char>() + keeps_a * packs_a_ * (row - first_row) * a_row,
                   column == first_column, dot);
          Matrix sums = sums_in_out ? gemm_.out.From(row, column)
                                    : Matrix{sums_buffer.pointer(), sums_stride}.From(
                                          keeps_sums * (row - first_row), keeps_sums * (column - first_column));
          sums.origin.type = gemm_.compute == Type::kS32 ? Type::kS32 : Type::kF32;
          Accumulate(sums, dot);
          if (last) Finish({sums, row, column, dot.rows, dot.columns});
          dot.next_b = nullptr;
        }
      }
      depth = next;
    }
  }

 private:
  // A block of the depth: part of one entry of the batch, or several whole entries.
  struct Depth {
    Index entry, entries, begin, end;
    Index size() const { return end - begin; }
  };

  Depth DepthFrom(Index entry, Index begin) const {
    return {entry, std::min(plan_.block_batch, gemm_.batch - entry), begin,
            std::min(gemm_.depth, begin + plan_.block_depth)};
  }

  bool IsReadableAsRows(const Operand& operand, Format format) const {
    return HasFormat(operand.data.type, format) && operand.depth_stride == 1 &&
           gemm_.depth % ElementsPerWord(engine_.b) == 0;
  }

  RightSide ChooseRightSide() const {
    const Operand& b = gemm_.b;
    if (b.in_panels) return RightSide::kPanels;
    if (b.compressed) return RightSide::kExpanded;
    if (engine_.inner) return IsReadableAsRows(b, engine_.b) ? RightSide::kInPlace : RightSide::kPacked;
    if (b.data.type != Type::kF32 || engine_.b != Format::kF32 || b.outer_stride != 1) return RightSide::kPacked;
    // Packing pays when enough rows share it, unless the matrix is already as compact and aligned as panels are.
    const bool compact = b.depth_stride <= 8 * kPanel && b.depth_stride % kPanel == 0;
    return gemm_.rows <= 12 || compact ? RightSide::kInPlace : RightSide::kPacked;
  }

  bool IsBuffered() const { return right_ == RightSide::kPacked || right_ == RightSide::kExpanded; }
  Index BlockWords(Format format) const { return CeilDiv(plan_.block_depth, ElementsPerWord(format)); }
  Index RowBytes(Format format) const { return PaddedStride(BlockWords(format)) * kWordBytes; }
  Index PanelBytes() const { return (BlockWords(engine_.b) | 1) * kPanelRowBytes; }
  Index BlockBytesOfB() const {
    return engine_.inner ? plan_.block_columns * RowBytes(engine_.b)
                         : CeilDiv(plan_.block_columns, kPanel) * PanelBytes();
  }

  void PackEntries(const Operand& from, Index outer, const Depth& depth, Format format, bool to_panels, char* to,
                   Index to_stride, Index to_batch) const {
    for (Index entry = 0; entry < depth.entries; ++entry) {
      backend_.pack({from.data + entry * from.batch_stride, outer, depth.size(), from.outer_stride, from.depth_stride,
                     format, to_panels, to + entry * to_batch, to_stride});
    }
  }

  void PrepareA(Index row, const Depth& depth, char* buffer, bool first_use, Dot& dot) const {
    const Operand a = gemm_.a.From(row, depth.begin, depth.entry);
    const Index bytes = SizeOf(a.data.type);
    dot.a = packs_a_ ? buffer : a.data.as<char>();
    dot.a_row = packs_a_ ? RowBytes(engine_.a) : a.outer_stride * bytes;
    dot.a_batch = packs_a_ ? dot.rows * dot.a_row : a.batch_stride * bytes;
    if (packs_a_ && first_use) PackEntries(a, dot.rows, depth, engine_.a, false, buffer, dot.a_row, dot.a_batch);
  }

  void PrepareB(Index column, const Depth& depth, char* buffer, Dot& dot) const {
    const Operand b = gemm_.b.From(column, depth.begin, depth.entry);
    const Index bytes = SizeOf(b.data.type);
    dot.b = IsBuffered() ? buffer : b.data.as<char>();
    dot.b_batch = IsBuffered() ? BlockBytesOfB() : b.batch_stride * bytes;
    dot.b_word = kPanelRowBytes;
    if (IsBuffered()) {
      dot.b_panel = engine_.inner ? RowBytes(engine_.b) : PanelBytes();
    } else if (b.in_panels || engine_.inner) {
      dot.b_panel = b.outer_stride * bytes;
    } else {
      dot.b_word = b.depth_stride * bytes, dot.b_panel = kPanelRowBytes;
    }
    if (right_ == RightSide::kPacked) {
      PackEntries(b, dot.columns, depth, engine_.b, !engine_.inner, buffer, dot.b_panel, dot.b_batch);
    } else if (right_ == RightSide::kExpanded) {
      b.compressed->PackBlock(
          {{}, dot.columns, depth.size(), b.outer_stride, b.depth_stride, engine_.b, true, buffer, dot.b_panel}, column,
          depth.begin);
    }
  }

  void Accumulate(Matrix sums, Dot& dot) const {
    dot.c = sums.origin.as<char>();
    dot.c_row = sums.stride * kWordBytes;
    if (dot.words > 0 && dot.batch > 0) return engine_.dot(dot);
    for (Index row = 0; row < dot.rows && dot.start == Start::kZero; ++row) {
      std::memset(sums.Row(row).data, 0, dot.columns * kWordBytes);
    }
  }

  void Finish(SumBlock block) const {
    if (gemm_.epilogue) gemm_.epilogue(block);
    if (block.sums.origin.type == gemm_.out.origin.type) return;
    backend_.convert(block.sums, gemm_.out.From(block.row, block.column), block.rows, block.columns);
  }

  const Backend& backend_;
  const Gemm& gemm_;
  const Engine engine_;
  const bool packs_a_;
  const RightSide right_;
  const Plan plan_;
};

}  // namespace

int ShiftOfB(const Backend& backend, Type a, Type b) {
  return backend.integer_format != Format::kBytes || a != b ? 0 : b == Type::kS8 ? 128 : -128;
}

void Multiply(const Backend& backend, Team& team, const Gemm& gemm) {
  if (gemm.rows == 0 || gemm.columns == 0) return;
  const Product product(backend, gemm, team.size());
  team.For(product.tasks(), [&](Index task) { product.Run(task); });
}

}  // namespace jax_xsmm
