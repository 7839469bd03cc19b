#include "gemm/loop_nest.h"

#include <algorithm>
#include <cstring>

#include "base/scratch.h"
#include "gemm/blocking.h"
#include "gemm/compressed_kernel.h"
#include "gemm/engine.h"
#include "gemm/epilogue.h"
#include "gemm/weights.h"

namespace jax_xsmm {
namespace {

// Whether the elements are words of this format as they lie in memory.
bool HasFormat(Type type, Format format) {
  return type == Type::kF32 ? format == Format::kF32
                            : format == (type == Type::kBf16 ? Format::kBf16Pairs : Format::kBytes);
}

bool IsReadableAsRows(const Gemm& gemm, const Engine& engine, const Operand& operand, Format format) {
  return HasFormat(operand.data.type, format) && operand.depth_stride == 1 &&
         gemm.depth % ElementsPerWord(engine.b) == 0;
}

Ahead AheadOfCaller(const Gemm& gemm) {
  return {gemm.needed_next.data(), CeilDiv(gemm.needed_next.size(), kLineBytes), kLineBytes, 1};
}

// A small product in a loop is over before a plan could be made for it.
bool IsOneBlock(const Gemm& gemm, const Engine& engine) {
  return gemm.b.in_panels && gemm.batch == 1 && !gemm.epilogue && !gemm.steps &&
         (!gemm.run || gemm.run >= gemm.depth) && gemm.out.origin.type == Type::kF32 && gemm.depth > 0 &&
         gemm.depth <= kLongSum && gemm.depth * gemm.columns <= kOneBlock &&
         IsReadableAsRows(gemm, engine, gemm.a, engine.a);
}

// Some rows of a product, with its kernel and its plan.
class Product {
 public:
  Product(const Backend& backend, const Gemm& gemm, const Engine& engine, Index first_row, Index rows, int threads)
      : backend_(backend),
        gemm_(gemm),
        first_row_(first_row),
        rows_(rows),
        engine_(engine),
        steps_(DivideSteps()),
        packs_a_(!engine.ReadsAAlongRows() && !IsReadableAsRows(gemm, engine_, gemm.a, engine_.a)),
        right_(ChooseRightSide()),
        plan_(PlanProduct({rows, gemm.columns, gemm.depth, gemm.batch, right_,
                           engine_.IsInner() || (gemm.b.depth_stride == 1 && gemm.b.outer_stride != 1),
                           engine_.ReadsPlainB() ? 2 : kWordBytes / ElementsPerWord(engine_.b), gemm.run, MayShareB()},
                          engine_.kernel.tile, threads, L2Bytes())),
        shares_a_(packs_a_ && gemm.columns > plan_.block_columns &&
                  gemm.batch * rows * RowBytes(engine_.a, gemm.depth) <= kMostSharedBytes),
        a_row_(RowBytes(engine_.a, shares_a_ ? gemm.depth : plan_.block_depth)),
        shared_a_(shares_a_ * gemm.batch * rows * a_row_, Type::kU8) {}

  bool SharesB() const { return plan_.shares_right; }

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

  Operand A(Index row, const Depth& depth) const { return gemm_.a.From(row, depth.begin, depth.entry); }
  Operand B(Index column, const Depth& depth) const { return gemm_.b.From(column, depth.begin, depth.entry); }

  Start StartAt(const Depth& depth) const {
    if (depth.entry == 0 && depth.begin == 0) return gemm_.start;
    return gemm_.start == Start::kAdd || gemm_.run || gemm_.depth * gemm_.batch > kLongSum ? Start::kAdd
                                                                                           : Start::kResume;
  }

  void RunTask(Index task) const {
    const Index first_row = first_row_ + task % plan_.row_tasks * plan_.task_rows;
    const Index first_column = task / plan_.row_tasks * plan_.task_columns;
    const Index end_row = std::min(first_row_ + rows_, first_row + plan_.task_rows);
    const Index end_column = std::min(gemm_.columns, first_column + plan_.task_columns);

    // Sums that are not in the output's type wait in a buffer, which holds one block unless a later one adds to it.
    const bool sums_in_out = SizeOf(gemm_.out.origin.type) == kWordBytes, keeps_sums = After(DepthFrom(0, 0)).entries;
    const Index sums_stride =
        gemm_.columns < kShortRow ? gemm_.columns : PaddedStride(keeps_sums ? plan_.task_columns : plan_.block_columns);
    const Scratch sums_buffer(!sums_in_out * (keeps_sums ? plan_.task_rows : plan_.block_rows) * sums_stride);
    const Scratch a_buffer((packs_a_ && !shares_a_) * plan_.block_batch * plan_.block_rows * a_row_, Type::kU8);
    const Scratch b_buffer(IsBuffered() * plan_.block_batch * BlockBytesOfB(), Type::kU8);
    const auto sums_at = [&](Index row, Index column) {
      Matrix sums = sums_in_out ? gemm_.out.From(row, column) : Matrix{sums_buffer.pointer(), sums_stride};
      if (!sums_in_out && keeps_sums) sums = sums.From(row - first_row, column - first_column);
      sums.origin.type = gemm_.compute == Type::kS32 ? Type::kS32 : Type::kF32;
      return sums;
    };

    // The next block of b is fetched during the last whole block of rows, so that it stays in cache.
    const Index fetching_row =
        first_row + std::max<Index>((end_row - first_row) / plan_.block_rows - 1, 0) * plan_.block_rows;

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
        const Ahead ahead = following < end_column ? AheadOfB(following, end_column, depth)
                            : next.entries         ? AheadOfB(first_column, end_column, next)
                                                   : AheadOfCaller(gemm_);
        for (Index row = first_row; row < end_row; row += dot.rows) {
          dot.ahead = row == fetching_row ? ahead : Ahead{};
          dot.rows = std::min(plan_.block_rows, end_row - row);
          PrepareA(row, depth, a_buffer.as<char>(), dot);
          if (!next.entries && gemm_.out.origin.type == Type::kBf16) dot.rounded = gemm_.out.From(row, column);
          const SumBlock block{sums_at(row, column), row, column, dot.rows, dot.columns};
          next.entries ? Accumulate(block.sums, dot) : Finish(block, dot);
        }
      }
      depth = next;
    } while (depth.entries);
  }

  Ahead AheadOfB(Index column, Index end_column, const Depth& depth) const {
    // A stream has no work to hide the fetching behind.
    if (right_ != RightSide::kPanels && (right_ != RightSide::kPacked || plan_.streams)) return {};
    const Operand b = B(column, depth);
    const Index columns = std::min(plan_.block_columns, end_column - column), bytes = SizeOf(b.data.type);
    const auto runs = [&](Index count, Index stride, Index elements) {
      return Ahead{b.data.as<char>(), count, stride * bytes, CeilDiv(elements * bytes, kLineBytes)};
    };
    if (b.in_panels) return runs(CeilDiv(columns, kPanel), b.outer_stride, depth.size() * kPanel);
    return b.depth_stride == 1 ? runs(columns, b.outer_stride, depth.size())
                               : runs(depth.size(), b.depth_stride, columns);
  }

  EpilogueParts DivideSteps() const {
    if (!gemm_.steps) return {};
    return engine_.kernel.finishes && gemm_.depth * gemm_.batch > 0 ? InParts(*gemm_.steps)
                                                                    : EpilogueParts{{}, *gemm_.steps};
  }

  RightSide ChooseRightSide() const {
    const Operand& b = gemm_.b;
    if (b.in_panels) return RightSide::kPanels;
    if (b.compressed) return RightSide::kExpanded;
    if (engine_.ReadsPlainB()) return RightSide::kInPlace;
    if (engine_.IsInner())
      return IsReadableAsRows(gemm_, engine_, b, engine_.b) ? RightSide::kInPlace : RightSide::kPacked;
    if (b.data.type != Type::kF32 || engine_.b != Format::kF32 || b.outer_stride != 1) return RightSide::kPacked;
    // Packing pays when enough rows share it, unless the matrix's rows are short, aligned and spread over the cache.
    const Index lines = b.depth_stride / kPanel;
    const bool compact = b.depth_stride % kPanel == 0 && lines <= (lines % 2 ? kMostOddLines : kMostEvenLines);
    return gemm_.rows <= kStreamingRows || compact ? RightSide::kInPlace : RightSide::kPacked;
  }

  bool MayShareB() const {
    return right_ == RightSide::kPacked && !engine_.IsInner() && gemm_.compute != Type::kS32 && gemm_.batch == 1 &&
           rows_ == gemm_.rows && gemm_.depth * gemm_.columns * kWordBytes <= kMostSharedBytes;
  }

  bool IsBuffered() const { return right_ == RightSide::kPacked || right_ == RightSide::kExpanded; }
  static Index RowBytes(Format format, Index depth) {
    return PaddedStride(CeilDiv(depth, ElementsPerWord(format))) * kWordBytes;
  }
  Index PanelBytes() const { return (CeilDiv(plan_.block_depth, ElementsPerWord(engine_.b)) | 1) * kPanelRowBytes; }
  Index BlockBytesOfB() const {
    return engine_.IsInner() ? plan_.block_columns * RowBytes(engine_.b, plan_.block_depth)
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
    const Index height = along ? kPackedAcross : kPackedAlongRows, deep = along ? kPackedAlongDepth : kPackedAcross;
    const Index across = CeilDiv(gemm_.depth, deep), down = CeilDiv(rows_, height);
    const auto pack = [&](Index piece) {
      const Index begin = piece % across * deep, row = piece / across % down * height, entry = piece / across / down;
      const Depth depth{entry, 1, begin, std::min(gemm_.depth, begin + deep)};
      PackEntries(A(first_row_ + row, depth), std::min(height, rows_ - row), depth, engine_.a, false,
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
    if (!packs_a_) {
      const Operand a = A(row, depth);
      const Index bytes = SizeOf(a.data.type);
      dot.a = a.data.as<char>(), dot.a_batch = a.batch_stride * bytes;
      dot.a_row = (engine_.ReadsAAlongRows() ? a.depth_stride : a.outer_stride) * bytes;
    } else if (shares_a_) {
      dot.a = SharedA(row, depth.begin, depth.entry), dot.a_row = a_row_, dot.a_batch = rows_ * a_row_;
    } else {
      dot.a = buffer, dot.a_row = a_row_, dot.a_batch = dot.rows * a_row_;
      PackEntries(A(row, depth), dot.rows, depth, engine_.a, false, buffer, a_row_, dot.a_batch);
    }
  }

  void PrepareB(Index column, const Depth& depth, char* buffer, Dot& dot) const {
    const Operand b = B(column, depth);
    const Index bytes = SizeOf(b.data.type);
    dot.b = IsBuffered() ? buffer : b.data.as<char>();
    dot.b_batch = IsBuffered() ? BlockBytesOfB() : b.batch_stride * bytes;
    dot.b_word = kPanelRowBytes;
    if (IsBuffered()) {
      dot.b_panel = engine_.IsInner() ? RowBytes(engine_.b, plan_.block_depth) : PanelBytes();
    } else if (b.in_panels || engine_.IsInner()) {
      dot.b_panel = b.outer_stride * bytes;
    } else {
      dot.b_word = b.depth_stride * bytes, dot.b_panel = kPanel * bytes;
    }
    if (right_ == RightSide::kPacked) {
      PackEntries(b, dot.columns, depth, engine_.b, !engine_.IsInner(), buffer, dot.b_panel, dot.b_batch);
    } else if (right_ == RightSide::kExpanded && engine_.ReadsPlainB()) {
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
    if (dot.words > 0 && dot.batch > 0) return backend_.Run(engine_.kernel, dot);
    for (Index row = 0; row < dot.rows && dot.start == Start::kZero; ++row) {
      std::memset(sums.Row(row).data, 0, dot.columns * kWordBytes);
    }
  }

  // Adds the last of the depth.
  void Finish(SumBlock block, Dot dot) const {
    const Epilogue first = steps_.in_registers.From(block.row, block.column);
    if (!first.IsEmpty()) dot.finish = &first;
    Accumulate(block.sums, dot);
    ApplyEpilogue(backend_, steps_.afterwards, block);
    if (gemm_.epilogue) gemm_.epilogue(block);
    if (block.sums.origin.type == gemm_.out.origin.type) return;
    const Matrix out = gemm_.out.From(block.row, block.column);
    const Index runs = block.sums.stride == block.columns && out.stride == block.columns ? 1 : block.rows;
    backend_.convert(block.sums, out, runs, block.rows * block.columns / runs);
  }

  const Backend& backend_;
  const Gemm& gemm_;
  const Index first_row_, rows_;
  const Engine engine_;
  const EpilogueParts steps_;
  const bool packs_a_;
  const RightSide right_;
  const Plan plan_;
  const bool shares_a_;  // Several blocks of b need it, so it is packed once, beforehand.
  const Index a_row_;
  const Scratch shared_a_;
};

}  // namespace

void MultiplyBlock(const Backend& backend, const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const DotKernel& kernel = b.in_panels ? ChooseEngine(backend, gemm).kernel : *KernelByColumns(backend, gemm.compute);
  const Index a_bytes = SizeOf(a.data.type), b_bytes = SizeOf(b.data.type), words = gemm.depth * b_bytes / kWordBytes;
  backend.Run(kernel, {.rows = gemm.rows,
                       .columns = gemm.columns,
                       .words = words,
                       .batch = gemm.batch,
                       .a = a.data.as<char>(),
                       .a_row = (b.in_panels ? a.outer_stride : a.depth_stride) * a_bytes,
                       .a_batch = a.batch_stride * a_bytes,
                       .b = b.data.as<char>(),
                       .b_word = b.depth_stride * kWordBytes,
                       .b_panel = (b.in_panels ? b.outer_stride : kPanel) * b_bytes,
                       .b_batch = b.batch_stride * b_bytes,
                       .c = gemm.out.origin.as<char>(),
                       .c_row = gemm.out.stride * kWordBytes,
                       .start = gemm.start,
                       .ahead = AheadOfCaller(gemm),
                       .finish = kernel.finishes ? gemm.steps : nullptr});
  if (gemm.steps && !kernel.finishes) ApplyEpilogue(backend, *gemm.steps, {gemm.out, 0, 0, gemm.rows, gemm.columns});
}

void RunLoopNest(const Backend& backend, Team& team, const Gemm& gemm) {
  const Engine engine = ChooseEngine(backend, gemm);
  if (team.size() == 1 && IsOneBlock(gemm, engine)) return MultiplyBlock(backend, gemm);
  const Index slab = EvenPiece(
      gemm.rows, std::max<Index>(kSlabElements / (gemm.batch * (gemm.depth + 2 * kPanel) + 1), kLeastSlabRows));
  for (Index row = 0; row < gemm.rows; row += slab) {
    const Product product(backend, gemm, engine, row, std::min(slab, gemm.rows - row), team.size());
    if (product.SharesB()) {
      const Weights panels(backend, team, gemm.b, {gemm.depth, gemm.columns}, engine.b);
      Gemm shared = gemm;
      shared.b = panels.From(0, 0);
      return RunLoopNest(backend, team, shared);
    }
    product.Run(team);
  }
}

}  // namespace jax_xsmm
