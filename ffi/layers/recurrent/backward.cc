#include <algorithm>
#include <utility>

#include "gemm/blocking.h"
#include "gemm/epilogue.h"
#include "gemm/gemm.h"
#include "gemm/gradient_sums.h"
#include "gemm/weights.h"
#include "layers/recurrent/sequences.h"

namespace jax_xsmm {
namespace {

class Backward {
 public:
  Backward(const Backend& backend, Team& team, const Recurrent& layer, const RecurrentGradients& gradients)
      : backend_(backend),
        layer_(layer),
        gradients_(gradients),
        width_(layer.cell.gates * layer.hidden),
        phases_(layer.cell.phases),
        batch_(backend, layer, team.size()),
        kernel_(backend, team, layer.kernel.Transposed(),
                {width_, gradients.dx && !layer.IsProjected() ? layer.inputs : 0},
                Weights::FormatFor(backend, layer.compute, layer.rows * layer.steps)),
        recurrent_kernels_{TransposedWeights(team, 0), TransposedWeights(team, 1)},
        dkernel_(gradients.dkernel, layer.inputs, width_, batch_.parts()),
        drecurrent_kernel_(gradients.drecurrent_kernel, layer.hidden, width_, batch_.parts()),
        dbias_(gradients.dbias, width_, batch_.parts()),
        drecurrent_bias_(gradients.drecurrent_bias, width_, batch_.parts()) {}

  void Run(Team& team) const {
    team.Split(batch_.parts(), [&](Index index, Team& share) {
      Part part{share, index};
      batch_.ForEachSequences(index, [&](const Sequences& sequences) { Run(part, sequences); });
      if (part.start == Start::kAdd) return;
      dkernel_.Zero(index);
      drecurrent_kernel_.Zero(index);
    });
    dkernel_.Finish(backend_, team);
    drecurrent_kernel_.Finish(backend_, team);
    dbias_.Finish();
    drecurrent_bias_.Finish();
  }

 private:
  struct Part {
    Team& team;
    Index index;
    Start start = Start::kZero;  // Of its weight gradients.
  };

  struct Buffers {
    Matrix dh, dc, d_gated_h;          // One row for each sequence.
    Matrix da, db, gated_h, gathered;  // One row for each place in a chunk.
  };

  // The product that ends a phase needs every unit's gradient, so it waits until threads next divide the units.
  struct Pending {
    const Phase* phase = nullptr;
    Index step = 0, place = 0, rows = 0;
  };

  Weights TransposedWeights(Team& team, Index phase) const {
    const Phase& own = phases_[std::min(phase, phases_.size - 1)];
    const Operand source = layer_.recurrent_kernel.Transposed().From(0, own.first_gate * layer_.hidden);
    return {
        backend_, team, source, {own.gates * layer_.hidden, phase < phases_.size ? layer_.hidden : 0}, batch_.format()};
  }

  void Run(Part& part, const Sequences& sequences) const {
    const Index rows = sequences.count(), capacity = sequences.chunk_capacity();
    const Index state_stride = PaddedStride(layer_.hidden), gates_stride = PaddedStride(width_);
    const Index gathered_stride = PaddedStride(std::max(layer_.IsProjected() ? 0 : layer_.inputs, layer_.hidden));
    const Scratch states(3 * rows * state_stride), da(capacity * gates_stride), gathered(capacity * gathered_stride);
    const Scratch db(layer_.cell.writes_db ? capacity * gates_stride : 0);
    const Scratch gated_h(phases_.size > 1 ? capacity * state_stride : 0);
    const auto state = [&](Index index) {
      return Matrix{states.pointer() + index * rows * state_stride, state_stride};
    };
    const Buffers buffers{state(0),
                          state(1),
                          state(2),
                          {da.pointer(), gates_stride},
                          {db.pointer() ? db.pointer() : da.pointer(), gates_stride},
                          {gated_h.pointer(), state_stride},
                          {gathered.pointer(), gathered_stride}};
    sequences.LoadState(gradients_.dfinal_h, buffers.dh);
    sequences.LoadState(gradients_.dfinal_c, buffers.dc);
    for (Index row = 0; row < rows; ++row) {
      if (sequences.IsCutAtEnd(row)) ZeroState(row, buffers.dh, buffers.dc, 0, layer_.hidden);
    }

    const std::vector<Index> boundaries = sequences.ChunkBoundaries();
    for (size_t i = boundaries.size() - 1; i > 0; --i) {
      const Sequences::Chunk chunk = sequences.ChunkOf(boundaries[i - 1], boundaries[i]);
      StepBack(part.team, sequences, chunk, buffers);
      AddWeightGradients(part, sequences, chunk, buffers);
      if (gradients_.dx) WriteInputGradient(part.team, sequences, chunk, buffers);
    }

    for (Index row = 0; row < rows; ++row) {
      sequences.StoreState(buffers.dh, row, gradients_.dinitial_h);
      sequences.StoreState(buffers.dc, row, gradients_.dinitial_c);
    }
    sequences.ZeroPadding(gradients_.dx, layer_.inputs);
  }

  void StepBack(Team& team, const Sequences& sequences, const Sequences::Chunk& chunk, const Buffers& buffers) const {
    Pending pending;
    for (Index offset = chunk.steps() - 1; offset >= 0; --offset) {
      for (Index phase = phases_.size - 1; phase >= 0; --phase) {
        const Pending next{&phases_[phase], chunk.first_step + offset, chunk.starts[offset], chunk.Running(offset)};
        ForEachUnitRange(team, layer_, next.rows, [&](Index unit, Index units) {
          if (pending.phase) Propagate(sequences, pending, unit, units, buffers);
          RunCell(sequences, next, unit, units, buffers);
        });
        pending = next;
      }
    }
    if (pending.step == 0 && !gradients_.dinitial_h && !gradients_.dinitial_c) return;
    ForEachUnitRange(team, layer_, pending.rows,
                     [&](Index unit, Index units) { Propagate(sequences, pending, unit, units, buffers); });
  }

  void RunCell(const Sequences& sequences, const Pending& at, Index unit, Index units, const Buffers& buffers) const {
    for (Index row = 0; row < at.rows; ++row) {
      const auto own = [&](const Matrix& buffer, Index first) {
        return buffer.From(first + row, unit).origin.as<float>();
      };
      const Index output = sequences.Position(row, at.step) * layer_.hidden + unit;
      at.phase->gradient({.units = units,
                          .hidden = layer_.hidden,
                          .activation = layer_.activation,
                          .record = sequences.Record(row, at.step) + unit,
                          .dh_output = gradients_.dh + output,
                          .dc_output = gradients_.dc + output,
                          .dh = own(buffers.dh, 0),
                          .dc = own(buffers.dc, 0),
                          .da = own(buffers.da, at.place),
                          .db = own(buffers.db, at.place),
                          .d_gated_h = own(buffers.d_gated_h, 0),
                          .gated_h = own(buffers.gated_h, at.place)});
    }
  }

  void Propagate(const Sequences& sequences, const Pending& at, Index unit, Index units, const Buffers& buffers) const {
    const bool ends_step = at.phase == phases_.begin();
    Team alone;
    Multiply(backend_, alone,
             {.rows = at.rows,
              .columns = units,
              .depth = at.phase->gates * layer_.hidden,
              .compute = layer_.compute,
              .a = Operand::ByRows(buffers.db.From(at.place, at.phase->first_gate * layer_.hidden)),
              .b = recurrent_kernels_[at.phase - phases_.begin()].From(0, unit),
              .out = (ends_step ? buffers.dh : buffers.d_gated_h).From(0, unit),
              .start = at.phase->start,
              .needed_next = sequences.Records(at.step - 1, units)});
    for (Index row = 0; row < at.rows && ends_step && layer_.resets; ++row) {
      if (sequences.IsCut(row, at.step)) ZeroState(row, buffers.dh, buffers.dc, unit, units);
    }
  }

  void AddWeightGradients(Part& part, const Sequences& sequences, const Sequences::Chunk& chunk,
                          const Buffers& buffers) const {
    const Index inputs = layer_.inputs, hidden = layer_.hidden;
    const auto add = [&](Matrix in, Index features, Matrix dz, Index columns, Matrix out) {
      Multiply(backend_, part.team,
               {.rows = features,
                .columns = columns,
                .depth = chunk.rows(),
                .compute = layer_.compute,
                .a = Operand::ByColumns(in),
                .b = Operand::ByColumns(dz),
                .out = out,
                .start = part.start});
    };
    if (dkernel_) {
      sequences.ForEach(part.team, chunk, [&](Index row, Index step, Index place) {
        backend_.convert({layer_.x + sequences.Position(row, step) * inputs}, buffers.gathered.From(place, 0), 1,
                         inputs);
      });
      add(buffers.gathered, inputs, buffers.da, width_, dkernel_.Part(part.index));
    }
    if (drecurrent_kernel_) {
      sequences.ForEach(part.team, chunk, [&](Index row, Index step, Index place) {
        CopyEnteringState(sequences, row, step, buffers.gathered.From(place, 0));
      });
      for (const Phase& phase : phases_) {
        const Index column = phase.first_gate * hidden;
        add(&phase == phases_.begin() ? buffers.gathered : buffers.gated_h, hidden, buffers.db.From(0, column),
            phase.gates * hidden, drecurrent_kernel_.Part(part.index).From(0, column));
      }
    }
    part.start = Start::kAdd;
    for (const auto& [dz, sums] :
         {std::pair(buffers.da, dbias_.Part(part.index)), std::pair(buffers.db, drecurrent_bias_.Part(part.index))}) {
      if (sums) BackThroughEpilogue(backend_, part.team, Activation::kNone, dz, {}, {}, sums, chunk.rows(), width_);
    }
  }

  // The outputs hold h at least as exactly as the product saw it, so the record need not.
  void CopyEnteringState(const Sequences& sequences, Index row, Index step, Matrix to) const {
    const Index hidden = layer_.hidden;
    if (sequences.IsCut(row, step) || (step == 0 && !layer_.initial_h)) {
      std::fill_n(to.origin.as<float>(), hidden, 0);
    } else if (step == 0) {
      std::copy_n(layer_.initial_h + sequences[row].index * hidden, hidden, to.origin.as<float>());
    } else {
      backend_.convert({layer_.h + sequences.Position(row, step - 1) * hidden}, to, 1, hidden);
    }
  }

  void WriteInputGradient(Team& team, const Sequences& sequences, const Sequences::Chunk& chunk,
                          const Buffers& buffers) const {
    const Index inputs = layer_.inputs;
    const Matrix dx = layer_.IsProjected() ? buffers.da : buffers.gathered;
    Multiply(backend_, team,
             {.rows = chunk.rows(),
              .columns = layer_.IsProjected() ? 0 : inputs,
              .depth = width_,
              .compute = layer_.compute,
              .a = Operand::ByRows(buffers.da),
              .b = kernel_.From(0, 0),
              .out = buffers.gathered});
    sequences.ForEach(team, chunk, [&](Index row, Index step, Index place) {
      backend_.convert(dx.From(place, 0), {gradients_.dx + sequences.Position(row, step) * inputs}, 1, inputs);
    });
  }

  const Backend& backend_;
  const Recurrent& layer_;
  const RecurrentGradients& gradients_;
  const Index width_;
  const List<Phase> phases_;
  const Batch batch_;
  const Weights kernel_, recurrent_kernels_[2];  // Transposed; the latter for each phase.
  const GradientSum dkernel_, drecurrent_kernel_;
  const BiasSum dbias_, drecurrent_bias_;
};

}  // namespace

void RecurrentBackward(const Backend& backend, Team& team, const Recurrent& layer,
                       const RecurrentGradients& gradients) {
  Backward(backend, team, layer, gradients).Run(team);
}

}  // namespace jax_xsmm
