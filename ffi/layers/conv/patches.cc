// A block of outputs at a time: the pixels that they read are gathered into rows, in cache, for one long product.
// That takes in the padding, the rounding, and lines of any length.
#include <algorithm>
#include <cstring>
#include <optional>

#include "gemm/blocking.h"
#include "gemm/weights.h"
#include "layers/conv/phases.h"

namespace jax_xsmm {
namespace {

// The depth of a phase's product is runs of taps that are neighbours both in the image and in the kernel.
class Patches {
 public:
  Patches(const Backend& backend, const Sweep& sweep, const WindowPhase& phase)
      : backend_(backend),
        sweep_(sweep),
        phase_(phase),
        format_(Weights::FormatFor(backend, sweep.compute, kPanel)),
        type_(format_ == Format::kBf16Pairs ? Type::kBf16 : Type::kF32),
        run_taps_(JoinsTaps() ? std::max<Index>(phase.width.taps, 1) : 1),
        run_(run_taps_ * sweep.inputs),
        padded_run_(RoundUp(run_, ElementsPerWord(format_))),
        runs_(phase.taps() / run_taps_) {}

  Format format() const { return format_; }
  Type type() const { return type_; }
  Index depth() const { return runs_ * padded_run_; }
  // Of gathered rows of this many elements, with room for what packing spills.
  Index Stride(Index elements) const {
    return PaddedStride(CeilDiv(elements, ElementsPerWord(format_)) + kPanel - 1) * ElementsPerWord(format_);
  }
  // How many pixels stay in cache, or at least pay for a pass over the weights.
  Index BlockPixels(Index least) const {
    const Index bytes = Stride(depth()) * SizeOf(type_) + sweep_.outputs * kWordBytes;
    return std::clamp<Index>(L2Bytes() / kPatchBlocksInL2 / bytes, least, kMostPatches);
  }

  // Calls body(first column of the patches, first place in the window, rows of the kernel).
  void ForEachRun(FunctionRef<void(Index, Index, Index)> body) const {
    const Index per_line = phase_.width.taps / run_taps_;
    for (Index run = 0; run < runs_; ++run) {
      const Index line = run / per_line;
      body(run * padded_run_, phase_.Place(line / phase_.height.taps, line % phase_.height.taps, run % per_line), run_);
    }
  }
  // Whether the runs are all of the kernel's rows, in order and with nothing between them.
  bool IsWholeKernel() const { return phase_.taps() == sweep_.geometry.places() && run_ == padded_run_; }
  // And whether those rows are evenly spaced.
  bool IsOneMatrix() const {
    return IsWholeKernel() && (phase_.taps() == 1 || sweep_.place_stride == sweep_.inputs * sweep_.input_stride);
  }

  // The rows of some pixels. A pointwise layer's may be x's own.
  Matrix Gather(Index group, Index first, Index end, Pointer buffer) const {
    const Index channels = sweep_.groups * sweep_.inputs;
    const Pointer x = sweep_.x + group * sweep_.inputs;
    if (IsInPlace()) return {x + first * channels, channels};
    const Matrix rows{buffer, Stride(depth())};
    if (sweep_.x_scale) {
      Scale(first, end, rows);
    } else if (depth()) {
      phase_.ForEachLine(first, end, [&](const Line& line) { GatherLine(x, line, rows.From(line.done, 0)); });
    }
    return rows;
  }
  bool IsInPlace() const {
    return phase_.geometry.IsPointwise() && run_ == padded_run_ && sweep_.x.type == type_ &&
           format_ != Format::kRoundedF32 && !sweep_.x_scale;
  }

  // Runs are written in order, as each spills zeros into the next.
  void GatherLine(Pointer x, const Line& line, Matrix rows) const {
    const Comb& width = phase_.width;
    const Comb::Segment &deep = phase_.depth.SegmentOf(line.depth), &high = phase_.height.SegmentOf(line.height);
    const Index channels = sweep_.groups * sweep_.inputs, row_bytes = rows.stride * SizeOf(type_);
    const Comb::Segment* wide = &width.SegmentOf(line.first);
    for (Line part = line; part.first < line.first + line.count; part.first += part.count, ++wide) {
      part.count = std::min(wide->end, line.first + line.count) - part.first;
      Pointer to = rows.Row(part.first - line.first);
      for (Index d = 0; d < phase_.depth.taps; ++d) {
        for (Index h = 0; h < phase_.height.taps; ++h) {
          const bool inside = d >= deep.first_tap && d < deep.end_tap && h >= high.first_tap && h < high.end_tap;
          for (Index w = 0; w < width.taps; w += run_taps_, to = to + padded_run_) {
            const Index first = std::max(w, wide->first_tap);
            const Index taps = inside ? std::min(w + run_taps_, wide->end_tap) - first : 0;
            for (Index row = 0; row < part.count && taps < run_taps_; ++row) {
              std::memset(to.as<char>() + row * row_bytes, 0, padded_run_ * SizeOf(type_));
            }
            if (taps <= 0) continue;
            backend_.pack({x + phase_.Input(part, d, h, first) * channels, part.count, taps * sweep_.inputs,
                           width.stride * channels, 1, format_, false, (to + (first - w) * sweep_.inputs).as<char>(),
                           row_bytes});
          }
        }
      }
    }
  }

 private:
  void Scale(Index first, Index end, Matrix rows) const {
    const Index channels = sweep_.inputs, image = phase_.pixels() / sweep_.geometry.batch;
    for (Index pixel = first, count; pixel < end; pixel += count) {
      count = std::min(end, RoundUp(pixel + 1, image)) - pixel;
      backend_.windows.scale({sweep_.x + pixel * channels, channels}, sweep_.x_scale + pixel / image * channels,
                             rows.From(pixel - first, 0), count, channels);
    }
  }

  bool JoinsTaps() const {
    return sweep_.groups == 1 && phase_.width.tap_stride == 1 && phase_.width.place_step == 1 &&
           sweep_.place_stride == sweep_.inputs * sweep_.input_stride;
  }

  const Backend& backend_;
  const Sweep& sweep_;
  const WindowPhase& phase_;
  const Format format_;
  const Type type_;
  const Index run_taps_, run_, padded_run_, runs_;
};

void ConvolvePhase(const Backend& backend, Team& team, const Sweep& sweep, const WindowPhase& phase,
                   const ConvOutput& output) {
  const Patches patches(backend, sweep, phase);
  // Few pixels would wait for the weights to be packed. A product packs them block by block, as it fetches them.
  const bool is_few = phase.pixels() <= kMostStreamingPixels && sweep.groups == 1;
  const bool streams = is_few && !sweep.panels.data && patches.IsOneMatrix();
  std::optional<PhaseWeights> weights;
  if (!streams)
    weights.emplace(backend, team, sweep, patches.format(), patches.depth(),
                    [&](auto body) { patches.ForEachRun(body); });
  const Index block = is_few ? phase.pixels() : EvenPiece(phase.pixels(), patches.BlockPixels(kLeastPatches));
  const Index columns = sweep.outputs, stride = patches.Stride(patches.depth());
  team.Split(CeilDiv(phase.pixels(), block), [&](Index index, Team& share) {
    const Index first = index * block, end = std::min(phase.pixels(), first + block);
    const Scratch rows(!patches.IsInPlace() * block * stride, patches.type());
    const Scratch buffer(!phase.IsWhole() * block * columns);
    for (Index group = 0; group < sweep.groups; ++group) {
      const Index channel = group * columns, piece = CeilDiv(end - first, share.size());
      share.For(patches.IsInPlace() ? 0 : CeilDiv(end - first, piece), [&](Index part) {
        patches.Gather(group, first + part * piece, std::min(end, first + (part + 1) * piece),
                       rows.pointer() + part * piece * stride);
      });
      const Epilogue steps = output.epilogue.From(first, channel);
      Gemm gemm{.rows = end - first,
                .columns = columns,
                .depth = patches.depth(),
                .compute = streams || sweep.panels.data ? sweep.compute : patches.type(),
                .a = Operand::ByRows(patches.Gather(group, first, first, rows.pointer())),
                .b = streams ? sweep.KernelAt(0, 0) : (*weights)[group],
                .out = {buffer.pointer(), columns}};
      if (phase.IsWhole()) gemm.out = output.At(first).From(0, channel), gemm.steps = &steps;
      Multiply(backend, share, gemm);
      if (phase.IsWhole()) continue;
      phase.ForEachLine(first, end, [&](const Line& line) {
        output.Finish(backend, {gemm.out.From(line.done, 0), 0, 0, line.count, columns}, phase.Output(line),
                      phase.width.output_step, channel);
      });
    }
  });
}

void GatherTiles(const Backend& backend, Team& team, const Sweep& sweep, const WindowPhase& phase, TileList list,
                 const ConvOutput& output) {
  constexpr Index kPixels = kTileSide * kTileSide;
  const Tiles tiles(sweep.geometry);
  const Patches patches(backend, sweep, phase);
  const PhaseWeights weights(backend, team, sweep, patches.format(), patches.depth(),
                             [&](auto body) { patches.ForEachRun(body); });
  const Index count = list.size(), block = EvenPiece(count, patches.BlockPixels(kLeastPatches) / kPixels);
  const Index stride = patches.Stride(patches.depth()), columns = sweep.outputs;
  team.Split(CeilDiv(count, block), [&](Index index, Team& share) {
    const TileList own = list.subspan(index * block, std::min(block, count - index * block));
    const auto for_each_line = [&](auto body) {
      Index done = 0;
      tiles.ForEachRun(own, [&](const Rectangle& run) {
        for (Index row = run.row; row < run.row + run.rows; ++row, done += run.columns) {
          body(Line{run.image, 0, row, run.column, run.columns, done});
        }
      });
      return done;
    };
    const Scratch row_buffer(block * kPixels * stride), sum_buffer(block * kPixels * columns);
    const Matrix rows{row_buffer.pointer(), stride}, sums{sum_buffer.pointer(), columns};
    const Index pixels =
        for_each_line([&](const Line& line) { patches.GatherLine(sweep.x, line, rows.From(line.done, 0)); });
    Multiply(backend, share,
             {pixels, columns, patches.depth(), 1, Type::kF32, Operand::ByRows(rows), weights[0], sums});
    for_each_line([&](const Line& line) {
      output.Finish(backend, {sums.From(line.done, 0), 0, 0, line.count, columns}, phase.Output(line));
    });
  });
}

void AddPhaseGradient(const Backend& backend, Team& team, const Sweep& sweep, const WindowPhase& phase,
                      const GradientPart& part) {
  const Patches patches(backend, sweep, phase);
  const Index begin = phase.pixels() * part.index / part.parts, end = phase.pixels() * (part.index + 1) / part.parts;
  if (begin == end || patches.depth() == 0) return;
  const Index most = team.size() > 1
                         ? std::clamp(kLeastGradientPatches * team.size(), kLeastSharedPatches, kMostSharedPatches)
                         : std::min(patches.BlockPixels(kLeastGradientPatches), kMostGradientPatches);
  const Index block = EvenPiece(end - begin, most);
  const Index channels = sweep.groups * sweep.outputs, stride = patches.Stride(patches.depth());
  const Index dz_stride = patches.Stride(sweep.outputs);
  const Scratch rows(!patches.IsInPlace() * block * stride, patches.type()),
      gradients(block * dz_stride, patches.type());
  for (Index first = begin; first < end; first += block) {
    const Index count = std::min(block, end - first), piece = CeilDiv(count, team.size());
    for (Index group = 0; group < sweep.groups; ++group) {
      team.For(CeilDiv(count, piece), [&](Index index) {
        const Index done = index * piece, stop = first + std::min(count, done + piece);
        patches.Gather(group, first + done, stop, rows.pointer() + done * stride);
        phase.ForEachLine(first + done, stop, [&](const Line& line) {
          backend.pack({part.dz + phase.Output(line) * channels + group * sweep.outputs, line.count, sweep.outputs,
                        phase.width.output_step * channels, 1, patches.format(), false,
                        (gradients.pointer() + (done + line.done) * dz_stride).as<char>(),
                        dz_stride * SizeOf(patches.type())});
        });
      });
      const Matrix x = patches.Gather(group, first, first, rows.pointer());
      const auto add = [&](Index column, Index place, Index weights) {
        Multiply(backend, team,
                 {.rows = weights,
                  .columns = sweep.outputs,
                  .depth = count,
                  .compute = patches.type(),
                  .a = Operand::ByColumns(x.From(0, column)),
                  .b = Operand::ByColumns({gradients.pointer(), dz_stride}),
                  .out = part.sums.From(place * sweep.inputs, group * sweep.outputs),
                  .start = Start::kAdd});
      };
      patches.IsWholeKernel() ? add(0, 0, patches.depth()) : patches.ForEachRun(add);
    }
  }
}

}  // namespace

constinit const PhaseMethod kGathered = {ConvolvePhase, GatherTiles, AddPhaseGradient};

}  // namespace jax_xsmm
