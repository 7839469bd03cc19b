// Batch-reduce products over the window, which read the image where it lies and never meet its padding.
#include <algorithm>
#include <utility>
#include <vector>

#include "gemm/blocking.h"
#include "gemm/weights.h"
#include "layers/conv/phases.h"

namespace jax_xsmm {
namespace {

// Elements between neighbours along each axis of an image.
struct Pitches {
  Pitches(const Geometry& geometry, Index Axis::* size, Index channels)
      : pixel(channels),
        line(pixel * (geometry.axes[2].*size)),
        image(line * (geometry.axes[1].*size) * (geometry.axes[0].*size)) {}

  const Index pixel, line, image;
};

// Whether the taps of a line of the window read one run of memory, whichever way round.
bool TapsAdjoin(const Sweep& sweep, const Comb& width) { return sweep.groups == 1 && std::abs(width.tap_stride) == 1; }

// And whether their rows of the kernel are one run too, in the same order.
bool TapsAdjoinInOrder(const Sweep& sweep, const Comb& width) {
  return TapsAdjoin(sweep, width) && width.tap_stride == 1 && width.place_step == 1;
}

TileSize TileOf(const Backend& backend, Type type) {
  return backend.Find(type == Type::kBf16 ? DotKind::kBf16 : DotKind::kF32)->tile;
}

// The rows of a product are outputs that have the same taps: neighbours in a line, or one pixel of several lines.
class Forward {
 public:
  Forward(const Backend& backend, Team& team, const Sweep& sweep, const WindowPhase& phase, const ConvOutput& output)
      : backend_(backend),
        sweep_(sweep),
        phase_(phase),
        output_(output),
        early_(InParts(output.epilogue).in_registers),
        late_{output.y, output.channels, InParts(output.epilogue).afterwards},
        x_(sweep.geometry, &Axis::input, sweep.groups * sweep.inputs),
        tile_(TileOf(backend, sweep.compute)),
        depth_(phase.taps() * sweep.inputs),
        weights_(backend, team, sweep, Weights::FormatFor(backend, sweep.compute, kPanel), depth_,
                 [this](auto body) { ForEachTap(body); }) {}

  void Run(Team& team) const {
    const Index slab = Slab();
    const Index slabs = CeilDiv(sweep_.outputs, slab), batch = sweep_.geometry.batch, sets = CeilDiv(batch, tile_.rows);
    const Index heights = phase_.height.outputs, lines = phase_.depth.outputs * heights, width = phase_.width.outputs;
    const Index cuts = CeilDiv(kLinesPerThread * team.size(), sweep_.groups * slabs * sets * lines);
    const Index piece = EvenPiece(width, std::min(kLongestLine, CeilDiv(width, cuts))), pieces = CeilDiv(width, piece);
    team.For(sweep_.groups * slabs * sets * lines * pieces, [&](Index task) {
      const auto next = [&](Index count) { return std::exchange(task, task / count) % count; };
      const Index group = next(sweep_.groups);  // Groups follow each other, while their pixels are in cache.
      const Index first = next(pieces) * piece, line = next(lines), set = next(sets), column = next(slabs) * slab;
      const Index image = batch * set / sets;
      RunLines({image, line / heights, line % heights, first, std::min(piece, width - first), 0},
               {batch * (set + 1) / sets - image, x_.image, sweep_.geometry.outputs() / batch}, group, column,
               std::min(slab, sweep_.outputs - column));
    });
  }

  void Run(Team& team, TileList list) const {
    const Tiles tiles(sweep_.geometry);
    const Index slab = Slab(), count = list.size();
    const Index piece = std::min(kLongestLine / kTileSide, CeilDiv(count, team.size())), pieces = CeilDiv(count, piece);
    team.For(CeilDiv(sweep_.outputs, slab) * pieces, [&](Index task) {
      const Index first = task % pieces * piece, column = task / pieces * slab;
      tiles.ForEachRun(list.subspan(first, std::min(piece, count - first)), [&](const Rectangle& run) {
        for (Index row = run.row, lines; row < run.row + run.rows; row += lines) {
          lines = std::min(phase_.height.SegmentOf(row).end, run.row + run.rows) - row;
          RunLines({run.image, 0, row, run.column, run.columns, 0}, {lines, x_.line, phase_.width.outputs}, 0, column,
                   std::min(slab, sweep_.outputs - column));
        }
      });
    });
  }

 private:
  // Evenly spaced lines that have the same taps: how many, and how far apart, in elements of x and in outputs.
  struct Lines {
    Index count, x, outputs;
  };

  // The columns of the weights that stay in the second cache while all the images go by.
  Index Slab() const {
    const Index fitting =
        Index(L2Bytes() * kBlockShareOfL2) / (depth_ * SizeOf(sweep_.compute)) / kWeightColumns * kWeightColumns;
    return EvenPiece(sweep_.outputs, std::max(fitting, kWeightColumns), kWeightColumns);
  }

  // Taps lie in the weights as they do in the image.
  Index RowOfWeights(Index d, Index h, Index w) const {
    const Comb& width = phase_.width;
    return ((d * phase_.height.taps + h) * width.taps + (width.tap_stride < 0 ? width.taps - 1 - w : w)) *
           sweep_.inputs;
  }

  void ForEachTap(FunctionRef<void(Index, Index, Index)> body) const {
    for (Index d = 0; d < phase_.depth.taps; ++d) {
      for (Index h = 0; h < phase_.height.taps; ++h) {
        for (Index w = 0; w < phase_.width.taps; ++w) body(RowOfWeights(d, h, w), phase_.Place(d, h, w), sweep_.inputs);
      }
    }
  }

  void RunLines(const Line& line, const Lines& lines, Index group, Index column, Index columns) const {
    const Comb& width = phase_.width;
    const Index pixel = phase_.Output(line);
    const Index channel = group * sweep_.outputs + column;
    const Scratch buffer((output_.y.type != Type::kF32) * lines.count * line.count * columns);
    const Matrix sums =
        buffer.pointer() ? Matrix{buffer.pointer(), columns} : output_.At(pixel, width.output_step).From(0, channel);
    const Index line_sums = buffer.pointer() ? line.count * columns : lines.outputs * output_.channels;
    const Comb::Segment* wide = &width.SegmentOf(line.first);
    for (Line part = line; part.first < line.first + line.count; part.first += part.count, ++wide) {
      part.count = std::min(wide->end, line.first + line.count) - part.first;
      // Evenly spaced outputs: how many, and how far apart they are in x, in the sums and in y's pixels.
      struct {
        Index count, x, sums, pixels;
      } rows{part.count, width.stride * x_.pixel, sums.stride, width.output_step},
          repeats{lines.count, lines.x, line_sums, lines.outputs};
      if (rows.count < 2 * lines.count && rows.count != lines.count) std::swap(rows, repeats);
      ForEachProduct(part, *wide, group, column, [&](Gemm& gemm, bool is_last) {
        gemm.rows = rows.count, gemm.columns = columns, gemm.a.outer_stride = rows.x;
        gemm.out = {sums.Row(part.first - line.first), rows.sums};
        for (Index i = 0; i < repeats.count; ++i) {
          const Index first = pixel + (part.first - line.first) * width.output_step + i * repeats.pixels;
          const Epilogue steps = early_.From(first, channel, rows.pixels);
          gemm.steps = is_last && !steps.IsEmpty() ? &steps : nullptr;
          gemm.depth ? MultiplyBlock(backend_, gemm) : Clear(gemm);
          gemm.a.data = gemm.a.data + repeats.x, gemm.out.origin = gemm.out.origin + repeats.sums;
        }
      });
    }
    for (Index i = 0; i < lines.count; ++i) {
      late_.Finish(backend_, {sums.From(0, i * line_sums), 0, 0, line.count, columns}, pixel + i * lines.outputs,
                   width.output_step, channel);
    }
  }

  void Clear(const Gemm& gemm) const {
    for (Index row = 0; row < gemm.rows; ++row) std::fill_n(gemm.out.Row(row).as<float>(), gemm.columns, 0);
    if (gemm.steps) ApplyEpilogue(backend_, *gemm.steps, {gemm.out, 0, 0, gemm.rows, gemm.columns});
  }

  // Those that add up to a segment's first output; one of no depth if it has no tap. The batch is the lines of the
  // window if their taps join, and else the taps of a line.
  void ForEachProduct(const Line& part, const Comb::Segment& wide, Index group, Index column, auto body) const {
    const Comb &height = phase_.height, &width = phase_.width;
    const Comb::Segment &deep = phase_.depth.SegmentOf(part.depth), &high = height.SegmentOf(part.height);
    const Index taps = wide.end_tap - wide.first_tap, lines = high.end_tap - high.first_tap;
    const Index w = width.tap_stride < 0 ? wide.end_tap - 1 : wide.first_tap;
    const bool joins = TapsAdjoin(sweep_, width);
    Gemm gemm{};
    if (taps == 0 || lines == 0 || deep.first_tap == deep.end_tap) return body(gemm, true);
    gemm.compute = sweep_.compute, gemm.depth = (joins ? taps : 1) * sweep_.inputs, gemm.batch = joins ? lines : taps;
    for (Index d = deep.first_tap; d < deep.end_tap; ++d) {
      for (Index h = high.first_tap; h < high.end_tap; h += joins ? lines : 1) {
        gemm.a = {sweep_.x + phase_.Input(part, d, h, w) * x_.pixel + group * sweep_.inputs, 0, 1,
                  joins ? height.tap_stride * x_.line : std::abs(width.tap_stride) * x_.pixel};
        gemm.b = weights_[group].From(column, RowOfWeights(d, h, w));
        gemm.b.batch_stride = (joins ? width.taps : 1) * sweep_.inputs * kPanel;
        body(gemm, d + 1 == deep.end_tap && (joins || h + 1 == high.end_tap));
        gemm.start = Start::kResume;
      }
    }
  }

  const Backend& backend_;
  const Sweep& sweep_;
  const WindowPhase& phase_;
  const ConvOutput& output_;
  const Epilogue early_;
  const ConvOutput late_;  // With the rest of the epilogue.
  const Pitches x_;
  const TileSize tile_;
  const Index depth_;
  const PhaseWeights weights_;
};

// The outputs for which a tap is in range.
Range Reach(const Comb& comb, Index tap) {
  Range reach{0, 0};
  for (const Comb::Segment& segment : comb.segments) {
    if (tap >= segment.first_tap && tap < segment.end_tap)
      reach = {reach.size() ? reach.first : segment.first, segment.end};
  }
  return reach;
}

// The gradient at a tap is a product whose depth is a box of outputs: those for which the tap is in range.
// In bfloat16 a word must hold two terms of a sum, so two images are interleaved, and then count as one.
class Gradient {
 public:
  Gradient(const Backend& backend, const Sweep& sweep, const WindowPhase& phase, const GradientPart& part, int threads)
      : backend_(backend),
        sweep_(sweep),
        phase_(phase),
        part_(part),
        x_(sweep.geometry, &Axis::input, sweep.groups * sweep.inputs),
        dz_(sweep.geometry, &Axis::output, sweep.groups * sweep.outputs) {
    ListPieces(threads);
  }

  // All parts have teams of one size, and so cut the batch into the same boxes.
  void Run(Team& team) const {
    const bool pairs = sweep_.compute == Type::kBf16;
    const Index batch = CeilDiv(sweep_.geometry.batch, 1 + pairs), height = phase_.height.outputs,
                width = phase_.width.outputs;
    const Index in_cache = std::min(kSummedPixels, L2Bytes() / 2 / (sweep_.outputs * kWordBytes));
    const Index most = in_cache * std::clamp(team.size() / 2, 1, kMostThreadPairs), pixels = EvenPiece(width, most);
    const Index lines = EvenPiece(height, std::max<Index>(most / pixels, 1));
    const Index fitting = std::min(most / (lines * pixels), kPairedWords / (x_.image + dz_.image));
    const Index images = EvenPiece(batch, std::clamp<Index>(fitting, 1, CeilDiv(batch, part_.parts)));
    const Scratch x_pairs(pairs * (images * x_.image + kPanel), Type::kU32),
        dz_pairs(pairs * (images * dz_.image + kPanel), Type::kU32);
    Range paired{};
    const Index boxes = CeilDiv(batch, images) * phase_.depth.outputs * CeilDiv(height, lines) * CeilDiv(width, pixels);
    for (Index index = boxes * part_.index / part_.parts; index < boxes * (part_.index + 1) / part_.parts; ++index) {
      Index rest = index;
      const auto next = [&](Index size, Index piece) {
        const Index count = CeilDiv(size, piece), first = std::exchange(rest, rest / count) % count * piece;
        return Range{first, std::min(size, first + piece)};
      };
      const Box box{next(width, pixels), next(height, lines), next(phase_.depth.outputs, 1), next(batch, images)};
      if (pairs && std::exchange(paired, box.images) != box.images) {
        team.For(2, [&](Index which) {
          which ? Interleave(sweep_.x, x_.image, paired, x_pairs) : Interleave(part_.dz, dz_.image, paired, dz_pairs);
        });
      }
      const Pointer x = pairs ? x_pairs.pointer() : sweep_.x + box.images.first * x_.image;
      const Pointer dz = pairs ? dz_pairs.pointer() : part_.dz + box.images.first * dz_.image;
      team.For(pieces_.size(), [&](Index piece) { Add(pieces_[piece], box, x, dz); });
    }
  }

 private:
  struct Box {
    Range pixels, lines, planes, images;
  };

  // Rows of the gradient that one task sums: some of one tap's, or of neighbouring taps that have the same reach.
  struct Piece {
    Index group, d, h, w;
    Range rows;
    Box reach;
  };

  void ListPieces(int threads) {
    const Comb& width = phase_.width;
    const bool joins = TapsAdjoinInOrder(sweep_, width);
    const Index lines = phase_.depth.taps * phase_.height.taps, all = sweep_.groups * phase_.taps() * sweep_.inputs;
    const Index most = threads == 1 ? all : RoundUp(CeilDiv(all, 2 * threads), TileOf(backend_, Type::kF32).rows);
    for (Index line = 0; line < sweep_.groups * lines; ++line) {
      const Index d = line % lines / phase_.height.taps, h = line % phase_.height.taps;
      for (Index w = 0, taps; w < width.taps; w += taps) {
        const Box reach{Reach(width, w), Reach(phase_.height, h), Reach(phase_.depth, d), {}};
        for (taps = 1; joins && w + taps < width.taps && Reach(width, w + taps) == reach.pixels;) ++taps;
        const Index rows = taps * sweep_.inputs, piece = EvenPiece(rows, most);
        for (Index row = 0; row < rows; row += piece) {
          pieces_.push_back({line / lines, d, h, w, {row, std::min(rows, row + piece)}, reach});
        }
      }
    }
  }

  // Panels that are one word deep lie end to end. Pairs are written in order, as each spills into the next.
  void Interleave(Pointer images, Index size, Range pairs, const Scratch& to) const {
    for (Index pair = pairs.first; pair < pairs.end; ++pair) {
      backend_.pack({images + 2 * pair * size, size, std::min<Index>(2, sweep_.geometry.batch - 2 * pair), 1, size,
                     Format::kBf16Pairs, true, (to.pointer() + (pair - pairs.first) * size).as<char>(),
                     kPanelRowBytes});
    }
  }

  // x and dz start at the box's first image.
  void Add(const Piece& piece, const Box& box, Pointer x, Pointer dz) const {
    const Range pixels = box.pixels.Within(piece.reach.pixels), lines = box.lines.Within(piece.reach.lines);
    if (pixels.size() <= 0 || lines.size() <= 0 || box.planes.Within(piece.reach.planes).size() <= 0) return;
    const Comb &height = phase_.height, &width = phase_.width;
    struct Along {
      Index count, x, dz;
    } axes[] = {{pixels.size(), width.stride * x_.pixel, width.output_step * dz_.pixel},
                {lines.size(), height.stride * x_.line, height.output_step * dz_.line},
                {box.images.size(), x_.image, dz_.image}};
    // A product takes the two longest.
    std::ranges::stable_sort(axes, std::greater(), &Along::count);
    const auto& [depth, batch, repeats] = axes;
    const Line corner{0, box.planes.first, lines.first, pixels.first, 0, 0};
    const Index input = phase_.Input(corner, piece.d, piece.h, piece.w) * x_.pixel + piece.group * sweep_.inputs;
    const Index row = phase_.Place(piece.d, piece.h, piece.w) * sweep_.inputs, column = piece.group * sweep_.outputs;
    for (Index i = 0; i < repeats.count; ++i) {
      MultiplyBlock(backend_,
                    {.rows = piece.rows.size(),
                     .columns = sweep_.outputs,
                     .depth = depth.count,
                     .batch = batch.count,
                     .compute = sweep_.compute,
                     .a = {x + input + piece.rows.first + i * repeats.x, 1, depth.x, batch.x},
                     .b = {dz + phase_.Output(corner) * dz_.pixel + column + i * repeats.dz, 1, depth.dz, batch.dz},
                     .out = part_.sums.From(row + piece.rows.first, column),
                     .start = Start::kAdd});
    }
  }

  const Backend& backend_;
  const Sweep& sweep_;
  const WindowPhase& phase_;
  const GradientPart& part_;
  const Pitches x_, dz_;
  std::vector<Piece> pieces_;
};

}  // namespace

bool ConvolvesInPlace(const Backend& backend, const Sweep& sweep, const WindowPhase& phase) {
  const Format format = Weights::FormatFor(backend, sweep.compute, kPanel);
  if (sweep.x.type != sweep.compute || format == Format::kRoundedF32 || sweep.inputs % ElementsPerWord(format))
    return false;
  if (phase.geometry.IsPointwise() || phase.taps() == 0) return false;
  if (phase.taps() * sweep.inputs / ElementsPerWord(format) > kLongSum) return false;
  const Index run = (TapsAdjoin(sweep, phase.width) ? phase.width.taps : 1) * sweep.inputs / ElementsPerWord(format);
  const Index slab_bytes =
      phase.taps() * sweep.inputs * std::min(sweep.outputs, kWeightColumns) * SizeOf(sweep.compute);
  const Index rows = TileOf(backend, sweep.compute).rows;
  const bool fills_tiles =
      sweep.geometry.batch >= kLeastTileShare * rows || phase.width.outputs >= kLeastLineTiles * rows;
  return fills_tiles && run >= kLeastRun && slab_bytes <= L2Bytes() * kMostSlabShareOfL2;
}

bool AddsGradientInPlace(const Backend& backend, const Sweep& sweep, const WindowPhase& phase,
                         const GradientPart& part) {
  const Geometry& geometry = sweep.geometry;
  const Index words = sweep.groups * (geometry.inputs() * sweep.inputs + geometry.outputs() * sweep.outputs);
  // Whole images are interleaved, by each phase and by each part that takes any of their pixels.
  const bool pairs_well = (geometry.batch % 2 == 0 || geometry.batch >= kLeastOddBatch) &&
                          words <= kPairedWords * geometry.batch &&
                          geometry.outputs() <= kMostPairedPhases * phase.pixels() && geometry.batch >= 2 * part.parts;
  const bool readable =
      sweep.compute == Type::kF32 ? sweep.x.type == Type::kF32 && part.dz.type == Type::kF32 : pairs_well;
  if (!readable || !KernelByColumns(backend, sweep.compute)) return false;
  const Index most_outputs = phase.taps() == 1 ? kMostPointwiseOutputs : kMostOutputs;
  const bool joins = TapsAdjoinInOrder(sweep, phase.width) && phase.width.segments.size() == 1;
  return (joins ? phase.width.taps : 1) * sweep.inputs >= kLeastRun && sweep.outputs > kStreamingRows &&
         sweep.outputs <= most_outputs;
}

constinit const PhaseMethod kInPlace = {
    [](const Backend& backend, Team& team, const Sweep& sweep, const WindowPhase& phase, const ConvOutput& output) {
      Forward(backend, team, sweep, phase, output).Run(team);
    },
    [](const Backend& backend, Team& team, const Sweep& sweep, const WindowPhase& phase, TileList list,
       const ConvOutput& output) { Forward(backend, team, sweep, phase, output).Run(team, list); },
    [](const Backend& backend, Team& team, const Sweep& sweep, const WindowPhase& phase, const GradientPart& part) {
      Gradient(backend, sweep, phase, part, team.size()).Run(team);
    }};

}  // namespace jax_xsmm
