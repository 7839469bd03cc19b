#include "layers/gemm.h"

#include <algorithm>
#include <cstring>

#include "base/scratch.h"
#include "layers/blocking.h"
#include "layers/compressed_kernel.h"

namespace jax_xsmm {
namespace {

constexpr Index kFew = 4;                  // Rows or columns for which inner products beat tiles.
constexpr Index kSharedPacking = 1 << 15;  // Elements that are worth packing on several threads.
constexpr Index kMostSharedBytes = 64 << 20;
constexpr Index kLongSum = 4096;  // Beyond this depth, blocks are summed apart to limit rounding.

// A kernel and the formats that it reads.
struct Engine {
  Format a, b;
  DotKernel dot;
  bool inner = false;
  bool reads_plain_b = false;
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
  const bool thin = (gemm.columns <= kFew && a.depth_stride == 1) || (gemm.rows <= kFew && b.depth_stride == 1);
  if (thin && gemm.depth >= 32 && !b.compressed) {
    return bf16 ? Engine{pairs, pairs, backend.inner_bf16, true} : Engine{wide, wide, backend.inner_f32, true};
  }
  if (gemm.rows <= kStreamingRows && b.data.type == Type::kBf16 && b.outer_stride == 1) {
    return {.a = wide, .b = wide, .dot = backend.dot_f32_by_plain_bf16, .reads_plain_b = true};
  }
  return bf16 && backend.dot_bf16 ? Engine{pairs, pairs, backend.dot_bf16} : Engine{wide, wide, backend.dot_f32};
}

// Whether the elements are words of this format as they lie in memory.
bool HasFormat(Type type, Format format) {
  return type == Type::kF32 ? format == Format::kF32
                            : format == (type == Type::kBf16 ? Format::kBf16Pairs : Format::kBytes);
}

// Some rows of a product, with its kernel and its plan.
class Product {
 public:
  Product(const Backend& backend, const Gemm& gemm, Index first_row, Index rows, int threads)
      : backend_(backend),
        gemm_(gemm),
        first_row_(first_row),
        rows_(rows),
        engine_(ChooseEngine(backend, gemm)),
        packs_a_(!IsReadableAsRows(gemm.a, engine_.a)),
        right_(ChooseRightSide()),
        plan_(PlanProduct({rows, gemm.columns, gemm.depth, gemm.batch, right_,
                           engine_.inner || (gemm.b.depth_stride == 1 && gemm.b.outer_stride != 1),
                           engine_.reads_plain_b ? 2 : kWordBytes / ElementsPerWord(engine_.b)},
                          threads, L2Bytes())),
        shares_a_(packs_a_ && gemm.columns > plan_.block_columns &&
                  gemm.batch * rows * RowBytes(engine_.a, gemm.depth) <= kMostSharedBytes),
        a_row_(RowBytes(engine_.a, shares_a_ ? gemm.depth : plan_.block_depth)),
        shared_a_(shares_a_ * gemm.batch * rows * a_row_, Type::kU8) {}

  void Run(Team& team) const {
    if (shares_a_) PackAllOfA(team);
    team.For(plan_.row_tasks * plan_.column_tasks, [&](Index task) { RunTask(task); });
  }

 private:
  // A block of the depth: part of one entry of the batch, or several whole entries.
  struct Depth {
    Index entry, entries, begin, end;
    Index size() const { return end - begin; }
  };

  Depth DepthFrom(Index entry, Index begin) const {
    const Index entries = gemm_.depth ? std::min(plan_.block_batch, gemm_.batch - entry) : 0;
    return {entry, entries, begin, std::min(gemm_.depth, begin + plan_.block_depth)};
  }

  Depth After(const Depth& depth) const {
    return depth.end < gemm_.depth ? DepthFrom(depth.entry, depth.end) : DepthFrom(depth.entry + depth.entries, 0);
  }

  Start StartAt(const Depth& depth) const {
    if (depth.entry == 0 && depth.begin == 0) return gemm_.start;
    return gemm_.start == Start::kAdd || gemm_.depth * gemm_.batch > kLongSum ? Start::kAdd : Start::kResume;
  }

  void RunTask(Index task) const {
    const Index first_row = first_row_ + task % plan_.row_tasks * plan_.task_rows;
    const Index first_column = task / plan_.row_tasks * plan_.task_columns;
    const Index end_row = std::min(first_row_ + rows_, first_row + plan_.task_rows);
    const Index end_column = std::min(gemm_.columns, first_column + plan_.task_columns);

    // Sums that are not in the output's type wait in a buffer, which holds one block unless a later one adds to it.
    const bool sums_in_out = SizeOf(gemm_.out.origin.type) == kWordBytes, keeps_sums = After(DepthFrom(0, 0)).entries;
    const Index sums_stride = PaddedStride(keeps_sums ? plan_.task_columns : plan_.block_columns);
    const Scratch sums_buffer(!sums_in_out * (keeps_sums ? plan_.task_rows : plan_.block_rows) * sums_stride);
    const Scratch a_buffer((packs_a_ && !shares_a_) * plan_.block_batch * plan_.block_rows * a_row_, Type::kU8);
    const Scratch b_buffer(IsBuffered() * plan_.block_batch * BlockBytesOfB(), Type::kU8);
    const auto sums_at = [&](Index row, Index column) {
      Matrix sums = sums_in_out ? gemm_.out.From(row, column) : Matrix{sums_buffer.pointer(), sums_stride};
      if (!sums_in_out && keeps_sums) sums = sums.From(row - first_row, column - first_column);
      sums.origin.type = gemm_.compute == Type::kS32 ? Type::kS32 : Type::kF32;
      return sums;
    };

    Depth depth = DepthFrom(0, 0);
    do {  // Even with nothing to sum, the sums are zeroed and finished.
      const Depth next = After(depth);
      Dot dot{};
      dot.words = CeilDiv(depth.size(), ElementsPerWord(engine_.b));
      dot.batch = depth.entries;
      dot.start = StartAt(depth);
      for (Index column = first_column; column < end_column; column += plan_.block_columns) {
        dot.columns = std::min(plan_.block_columns, end_column - column);
        PrepareB(column, depth, b_buffer.as<char>(), dot);
        const Index following = column + dot.columns;
        dot.ahead = following < end_column ? AheadOfB(following, end_column, depth)
                    : next.entries         ? AheadOfB(first_column, end_column, next)
                                           : AheadOfCaller(dot.words);
        for (Index row = first_row; row < end_row; row += plan_.block_rows, dot.ahead = {}) {
          dot.rows = std::min(plan_.block_rows, end_row - row);
          PrepareA(row, depth, a_buffer.as<char>(), dot);
          Accumulate(sums_at(row, column), dot);
          if (!next.entries) Finish({sums_at(row, column), row, column, dot.rows, dot.columns});
        }
      }
      depth = next;
    } while (depth.entries);
  }

  Ahead AheadOfB(Index column, Index end_column, const Depth& depth) const {
    if (right_ != RightSide::kPanels) return {};
    return {gemm_.b.From(column, depth.begin).data.as<char>(),
            CeilDiv(std::min(plan_.block_columns, end_column - column), kPanel),
            gemm_.b.outer_stride * SizeOf(gemm_.b.data.type)};
  }

  // A tile walks through what it fetches as it does through b, so it takes panels to walk line by line.
  Ahead AheadOfCaller(Index words) const {
    if (right_ != RightSide::kPanels || gemm_.needed_next.empty() || words == 0) return {};
    return {gemm_.needed_next.data(), CeilDiv(gemm_.needed_next.size(), words * kPanelRowBytes),
            words * kPanelRowBytes};
  }

  bool IsReadableAsRows(const Operand& operand, Format format) const {
    return HasFormat(operand.data.type, format) && operand.depth_stride == 1 &&
           gemm_.depth % ElementsPerWord(engine_.b) == 0;
  }

  RightSide ChooseRightSide() const {
    const Operand& b = gemm_.b;
    if (b.in_panels) return RightSide::kPanels;
    if (b.compressed) return RightSide::kExpanded;
    if (engine_.reads_plain_b) return RightSide::kInPlace;
    if (engine_.inner) return IsReadableAsRows(b, engine_.b) ? RightSide::kInPlace : RightSide::kPacked;
    if (b.data.type != Type::kF32 || engine_.b != Format::kF32 || b.outer_stride != 1) return RightSide::kPacked;
    // Packing pays when enough rows share it, unless the matrix's rows are short, aligned and spread over the cache.
    const Index lines = b.depth_stride / kPanel;
    const bool compact = b.depth_stride % kPanel == 0 && lines <= (lines % 2 ? 48 : 8);
    return gemm_.rows <= kStreamingRows || compact ? RightSide::kInPlace : RightSide::kPacked;
  }

  bool IsBuffered() const { return right_ == RightSide::kPacked || right_ == RightSide::kExpanded; }
  static Index RowBytes(Format format, Index depth) {
    return PaddedStride(CeilDiv(depth, ElementsPerWord(format))) * kWordBytes;
  }
  Index PanelBytes() const { return (CeilDiv(plan_.block_depth, ElementsPerWord(engine_.b)) | 1) * kPanelRowBytes; }
  Index BlockBytesOfB() const {
    return engine_.inner ? plan_.block_columns * RowBytes(engine_.b, plan_.block_depth)
                         : CeilDiv(plan_.block_columns, kPanel) * PanelBytes();
  }

  void PackEntries(const Operand& from, Index outer, const Depth& depth, Format format, bool to_panels, char* to,
                   Index to_stride, Index to_batch) const {
    for (Index entry = 0; entry < depth.entries; ++entry) {
      backend_.pack({from.data + entry * from.batch_stride, outer, depth.size(), from.outer_stride, from.depth_stride,
                     format, to_panels, to + entry * to_batch, to_stride});
    }
  }

  void PackAllOfA(Team& team) const {
    // Pieces that are long the way that the source runs.
    const bool along = gemm_.a.depth_stride == 1;
    const Index height = along ? 32 : 256, deep = along ? 4096 : 64;
    const Index across = CeilDiv(gemm_.depth, deep), down = CeilDiv(rows_, height);
    const auto pack = [&](Index piece) {
      const Index begin = piece % across * deep, row = piece / across % down * height, entry = piece / across / down;
      PackEntries(gemm_.a.From(first_row_ + row, begin, entry), std::min(height, rows_ - row),
                  {entry, 1, begin, std::min(gemm_.depth, begin + deep)}, engine_.a, false,
                  SharedA(first_row_ + row, begin, entry), a_row_, 0);
    };
    Team alone;
    (rows_ * gemm_.depth * gemm_.batch < kSharedPacking ? alone : team).For(across * down * gemm_.batch, pack);
  }

  char* SharedA(Index row, Index depth, Index entry) const {
    return shared_a_.as<char>() + (entry * rows_ + row - first_row_) * a_row_ +
           depth / ElementsPerWord(engine_.a) * kWordBytes;
  }

  void PrepareA(Index row, const Depth& depth, char* buffer, Dot& dot) const {
    const Operand a = gemm_.a.From(row, depth.begin, depth.entry);
    if (!packs_a_) {
      const Index bytes = SizeOf(a.data.type);
      dot.a = a.data.as<char>(), dot.a_row = a.outer_stride * bytes, dot.a_batch = a.batch_stride * bytes;
    } else if (shares_a_) {
      dot.a = SharedA(row, depth.begin, depth.entry), dot.a_row = a_row_, dot.a_batch = rows_ * a_row_;
    } else {
      dot.a = buffer, dot.a_row = a_row_, dot.a_batch = dot.rows * a_row_;
      PackEntries(a, dot.rows, depth, engine_.a, false, buffer, dot.a_row, dot.a_batch);
    }
  }

  void PrepareB(Index column, const Depth& depth, char* buffer, Dot& dot) const {
    const Operand b = gemm_.b.From(column, depth.begin, depth.entry);
    const Index bytes = SizeOf(b.data.type);
    dot.b = IsBuffered() ? buffer : b.data.as<char>();
    dot.b_batch = IsBuffered() ? BlockBytesOfB() : b.batch_stride * bytes;
    dot.b_word = kPanelRowBytes;
    if (IsBuffered()) {
      dot.b_panel = engine_.inner ? RowBytes(engine_.b, plan_.block_depth) : PanelBytes();
    } else if (b.in_panels || engine_.inner) {
      dot.b_panel = b.outer_stride * bytes;
    } else {
      dot.b_word = b.depth_stride * bytes, dot.b_panel = kPanel * bytes;
    }
    if (right_ == RightSide::kPacked) {
      PackEntries(b, dot.columns, depth, engine_.b, !engine_.inner, buffer, dot.b_panel, dot.b_batch);
    } else if (right_ == RightSide::kExpanded && engine_.reads_plain_b) {
      dot.b_word = kPanel * bytes;
      for (Index panel = 0; panel < CeilDiv(dot.columns, kPanel); ++panel) {
        b.compressed->Expand(column / kPanel + panel, depth.begin, depth.size(),
                             reinterpret_cast<uint16_t*>(buffer + panel * dot.b_panel));
      }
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
  const Index first_row_, rows_;
  const Engine engine_;
  const bool packs_a_;
  const RightSide right_;
  const Plan plan_;
  const bool shares_a_;  // Several blocks of b need it, so it is packed once, beforehand.
  const Index a_row_;
  const Scratch shared_a_;
};

// Few columns leave vectors half empty, and a left operand that runs along its rows must be packed. The transposed
// product has neither fault, which pays for turning its result around if the sums are long.
bool PrefersTranspose(const Gemm& gemm) {
  return gemm.a.depth_stride != 1 && gemm.columns <= kStreamingRows && gemm.rows > gemm.columns &&
         gemm.depth >= 8 * gemm.columns && gemm.out.stride == gemm.columns && gemm.start != Start::kResume &&
         !gemm.epilogue;
}

void MultiplyTransposed(const Backend& backend, Team& team, const Gemm& gemm) {
  const Index rows = gemm.rows, columns = gemm.columns;
  const Scratch transposed(columns * rows), upright(rows * columns);
  Multiply(backend, team,
           {columns, rows, gemm.depth, gemm.batch, gemm.compute, gemm.b, gemm.a, {transposed.pointer(), rows}});
  for (Index column = 0; column < columns; ++column) {
    for (Index row = 0; row < rows; ++row) upright.as()[row * columns + column] = transposed.as()[column * rows + row];
  }
  const Matrix sums{upright.pointer()};  // As one long row, like the output, which has no gaps.
  if (gemm.start == Start::kAdd) return backend.combine(BinaryOp::kAdd, gemm.out, 1, sums, 1, 1, rows * columns);
  backend.convert(sums, gemm.out, 1, rows * columns);
}

}  // namespace

int ShiftOfB(const Backend& backend, Type a, Type b) {
  return backend.integer_format != Format::kBytes || a != b ? 0 : b == Type::kS8 ? 128 : -128;
}

void Multiply(const Backend& backend, Team& team, const Gemm& gemm) {
  if (gemm.rows == 0 || gemm.columns == 0) return;
  if (PrefersTranspose(gemm)) return MultiplyTransposed(backend, team, gemm);
  // Slabs of rows bound the memory that a takes when it is packed.
  const Index slab = EvenPiece(gemm.rows, std::max<Index>((8 << 20) / (gemm.batch * (gemm.depth + 32) + 1), 96));
  for (Index row = 0; row < gemm.rows; row += slab) {
    Product(backend, gemm, row, std::min(slab, gemm.rows - row), team.size()).Run(team);
  }
}

}  // namespace jax_xsmm
