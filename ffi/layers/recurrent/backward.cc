#include <algorithm>
#include <utility>

#include "gemm/blocking.h"
#include "gemm/gemm.h"
#include "gemm/gradient_sums.h"
#include "gemm/weights.h"
#include "layers/recurrent/sequences.h"

namespace jax_xsmm {
namespace {

// Terms of a bias's gradient that the cells add up in float32. docs/precision.md bounds the error by it.
constexpr Index kTermsInSum = 48;

class Backward {
 public:
  Backward(const Backend& backend, Team& team, const Recurrent& layer, const RecurrentGradients& gradients)
      : backend_(backend),
        layer_(layer),
        gradients_(gradients),
        width_(layer.cell.gates * layer.hidden),
        phases_(layer.cell.phases),
        batch_(backend, layer, team.size(), (layer.HasKernel() * layer.inputs + layer.h_size()) * width_),
        kernel_(backend, team, layer.kernel.Transposed(),
                {width_, gradients.dx && layer.HasKernel() ? layer.inputs : 0},
                layer.IfPacked(Weights::FormatFor(backend, layer.compute, layer.rows * layer.steps))),
        recurrent_kernels_{TransposedWeights(team, 0), TransposedWeights(team, 1), TransposedWeights(team, 2),
                           TransposedWeights(team, 3)},
        projection_(backend, team, layer.projection.Transposed(), {layer.projected, layer.projected ? layer.hidden : 0},
                    layer.IfPacked(batch_.format())),
        dkernel_(gradients.dkernel, layer.inputs, width_, batch_.parts()),
        drecurrent_kernel_(gradients.drecurrent_kernel, layer.h_size(), width_, batch_.parts()),
        dprojection_(gradients.dprojection, layer.hidden, layer.projected, batch_.parts()),
        dbias_(gradients.dbias, width_, batch_.parts()),
        drecurrent_bias_(gradients.drecurrent_bias, width_, batch_.parts()),
        dpeepholes_(gradients.dpeepholes, layer.cell.peepholes * layer.hidden, batch_.parts()),
        ones_(gradients.dattention ? layer.hidden : 0, 1) {}

  void Run(Team& team) const {
    team.Split(batch_.parts(), [&](Index index, Team& share) {
      Part part{share, index};
      batch_.ForEachSequences(index, [&](const Sequences& sequences) { Run(part, sequences); });
      if (part.start == Start::kAdd) return;
      for (const GradientSum* sum : {&dkernel_, &drecurrent_kernel_, &dprojection_}) sum->Zero(index);
    });
    for (const GradientSum* sum : {&dkernel_, &drecurrent_kernel_, &dprojection_}) sum->Finish(backend_, team);
    for (const BiasSum* sum : {&dbias_, &drecurrent_bias_, &dpeepholes_}) sum->Finish();
  }

 private:
  struct Part {
    Team& team;
    Index index;
    Start start = Start::kZero;  // Of its weight gradients.
  };

  struct Buffers {
    Matrix dh, dc, d_gated_h, d_dropped;                                     // One row for each sequence.
    Matrix da, db, gated_h, gathered, dprojected, dropped, attention_terms;  // One row for each place in a chunk.
    Matrix da_sums, db_sums;                                                 // One row for kTermsInSum places.
  };

  // The product that ends a phase needs every unit's gradient, so it waits until threads next divide the units.
  struct Pending {
    const Phase* phase = nullptr;
    Index step = 0, place = 0, first = 0, rows = 0;  // `place` is that of the row `first`.
    Index term = 0;                                  // And so is this, which counts the places lane by lane.
  };

  // Those of the gates that multiply the same operand, if this one is their first.
  Weights TransposedWeights(Team& team, Index gate) const {
    Index gates = 0;
    for (const Phase& phase : phases_) {
      const Index place = gate - phase.first_gate, alike = layer_.GatesAlike(phase);
      if (place >= 0 && place < phase.gates && place % alike == 0) gates = alike;
    }
    const Operand source = layer_.recurrent_kernel.Transposed().From(0, gates ? gate * layer_.hidden : 0);
    return {
        backend_, team, source, {gates * layer_.hidden, gates ? layer_.h_size() : 0}, layer_.IfPacked(batch_.format())};
  }

  void Run(Part& part, const Sequences& sequences) const {
    const Index rows = sequences.count(), capacity = sequences.chunk_capacity();
    const Index state_stride = PaddedStride(std::max(layer_.hidden, layer_.h_size()));
    // Without a kernel, da is the gradient of x, and must not be rounded.
    const Type gates_type = layer_.HasKernel() ? layer_.compute : Type::kF32;
    const Index gates_stride = PaddedStride(width_, gates_type);
    const Index sums_stride = PaddedStride(width_ + layer_.cell.peepholes * layer_.hidden);
    const Index most_sums = capacity / kTermsInSum + batch_.lanes();
    const Index gathered_stride =
        PaddedStride(std::max<Index>({layer_.HasKernel() * layer_.inputs, layer_.h_size(), 1}));
    const Scratch states(4 * rows * state_stride), gathered(capacity * gathered_stride);
    const Scratch da(capacity * gates_stride, gates_type), da_sums(most_sums * sums_stride);
    const bool has_db = layer_.cell.writes_db;
    const Scratch db(has_db * capacity * gates_stride, gates_type), db_sums(has_db * most_sums * sums_stride);
    const Scratch attention_terms(layer_.cell.attends ? capacity * state_stride : 0);
    const Scratch gated_h(phases_.size > 1 || layer_.projected ? capacity * state_stride : 0);
    const Scratch dprojected(layer_.projected ? capacity * state_stride : 0);
    const Scratch dropped(layer_.dropout ? capacity * state_stride : 0);
    const auto state = [&](Index index) {
      return Matrix{states.pointer() + index * rows * state_stride, state_stride};
    };
    const Buffers buffers{state(0),
                          state(1),
                          state(2),
                          state(3),
                          {da.pointer(), gates_stride},
                          {(has_db ? db : da).pointer(), gates_stride},
                          {gated_h.pointer(), state_stride},
                          {gathered.pointer(), gathered_stride},
                          {dprojected.pointer(), state_stride},
                          {dropped.pointer(), state_stride},
                          {attention_terms.pointer(), state_stride},
                          {da_sums.pointer(), sums_stride},
                          {(has_db ? db_sums : da_sums).pointer(), sums_stride}};
    sequences.LoadState(gradients_.dfinal_h, buffers.dh, layer_.h_size());
    sequences.LoadState(gradients_.dfinal_c, buffers.dc, layer_.hidden);
    for (Index row = 0; row < rows; ++row) {
      if (sequences.IsCutAtEnd(row)) Cut(row, 0, layer_.h_size(), buffers);
    }

    const std::vector<Index> boundaries = sequences.ChunkBoundaries();
    for (size_t i = boundaries.size() - 1; i > 0; --i) {
      const Sequences::Chunk chunk = sequences.ChunkOf(boundaries[i - 1], boundaries[i]);
      const Index running = chunk.Running(0), lanes = std::min(batch_.lanes(), running);
      const Index sums = chunk.rows() / kTermsInSum + lanes;
      for (const Matrix& own : {buffers.da_sums, buffers.db_sums}) Zero(own, 0, 0, sums * sums_stride);
      part.team.Split(lanes, [&](Index lane, Team& share) {
        Buffers own = buffers;  // No two lanes may add to one row.
        own.da_sums = own.da_sums.From(lane, 0), own.db_sums = own.db_sums.From(lane, 0);
        StepBack(share, sequences, chunk, running * lane / lanes, running * (lane + 1) / lanes, own);
      });
      AddBiasGradients(part, sums, buffers);
      AddWeightGradients(part, sequences, chunk, buffers);
      if (gradients_.dx) WriteInputGradient(part.team, sequences, chunk, buffers);
      if (gradients_.dattention) WriteAttentionGradient(part.team, sequences, chunk, buffers);
    }

    for (Index row = 0; row < rows; ++row) {
      sequences.StoreState(buffers.dh, row, gradients_.dinitial_h, layer_.h_size());
      sequences.StoreState(buffers.dc, row, gradients_.dinitial_c, layer_.hidden);
    }
    sequences.ZeroPadding(gradients_.dx, layer_.inputs);
    sequences.ZeroPadding(gradients_.dattention, 1);
  }

  // For a range of h's units. Under a projection c has others, but no thread is using it, so the first takes it whole.
  void Cut(Index row, Index unit, Index units, const Buffers& buffers) const {
    Zero(buffers.dh, row, unit, units);
    if (!layer_.projected) Zero(buffers.dc, row, unit, units);
    if (layer_.projected && unit == 0) Zero(buffers.dc, row, 0, layer_.hidden);
  }

  void StepBack(Team& team, const Sequences& sequences, const Sequences::Chunk& chunk, Index first, Index end,
                Buffers buffers) const {
    for (Matrix* state : {&buffers.dh, &buffers.dc, &buffers.d_gated_h, &buffers.d_dropped})
      *state = state->From(first, 0);
    Index term = 0;
    for (Index offset = 0; offset < chunk.steps(); ++offset) term += std::min(first, chunk.Running(offset));
    Pending pending;
    for (Index offset = chunk.steps() - 1; offset >= 0; --offset) {
      const Index rows = std::min(end, chunk.Running(offset)) - first;
      if (rows <= 0) continue;
      for (Index phase = phases_.size - 1; phase >= 0; --phase) {
        const Pending next{&phases_[phase], chunk.first_step + offset, chunk.starts[offset] + first, first, rows, term};
        ForEachUnitRange(team, layer_, next.rows, layer_.h_size(), [&](Index unit, Index units) {
          if (pending.phase) Propagate(sequences, pending, unit, units, buffers);
          layer_.projected ? AddIncoming(sequences, next, unit, units, buffers)
                           : RunCell(sequences, next, unit, units, buffers);
        });
        if (layer_.projected) BackThroughProjection(team, sequences, next, buffers);
        pending = next;
      }
      term += rows;
    }
    if (pending.step == 0 && !gradients_.dinitial_h && !gradients_.dinitial_c) return;
    ForEachUnitRange(team, layer_, pending.rows, layer_.h_size(),
                     [&](Index unit, Index units) { Propagate(sequences, pending, unit, units, buffers); });
  }

  void AddIncoming(const Sequences& sequences, const Pending& at, Index unit, Index units,
                   const Buffers& buffers) const {
    const Matrix total = buffers.dprojected.From(at.place, unit), carried = buffers.dh.From(0, unit);
    if (!gradients_.dh) return backend_.convert(carried, total, at.rows, units);
    for (Index row = 0; row < at.rows; ++row) {
      backend_.convert({gradients_.dh + sequences.Position(at.first + row, at.step) * layer_.projected + unit},
                       total.From(row, 0), 1, units);
    }
    backend_.combine(BinaryOp::kAdd, total, 1, carried, 1, at.rows, units);
  }

  void BackThroughProjection(Team& team, const Sequences& sequences, const Pending& at, const Buffers& buffers) const {
    ForEachUnitRange(team, layer_, at.rows, layer_.hidden, [&](Index unit, Index units) {
      Team alone;
      Multiply(backend_, alone,
               {.rows = at.rows,
                .columns = units,
                .depth = layer_.projected,
                .compute = layer_.compute,
                .a = Operand::ByRows(buffers.dprojected.From(at.place, 0)),
                .b = projection_.From(0, unit),
                .out = buffers.d_gated_h.From(0, unit)});
      RunCell(sequences, at, unit, units, buffers);
    });
  }

  void RunCell(const Sequences& sequences, const Pending& at, Index unit, Index units, const Buffers& buffers) const {
    for (Index row = 0; row < at.rows; ++row) {
      const auto own = [&](const Matrix& buffer, Index first) {
        return buffer.From(first + row, unit).origin.as<float>();
      };
      const auto sums = [&](const Matrix& buffer) {
        return buffer.Row((at.term + row) / kTermsInSum).as<float>() + unit;
      };
      const Index position = sequences.Position(at.first + row, at.step), output = position * layer_.hidden + unit;
      if (!layer_.projected)
        sequences.FetchStep(at.first + row, at.step - 1, gradients_.dh + unit, layer_.hidden, units);
      at.phase->gradient({.units = units,
                          .hidden = layer_.hidden,
                          .activation = layer_.activation,
                          .record = sequences.Record(at.first + row, at.step) + unit,
                          .peepholes = layer_.peepholes ? layer_.peepholes + unit : nullptr,
                          .attention = layer_.attention ? layer_.attention[position] : 0,
                          .dh_output = layer_.projected ? Pointer{} : gradients_.dh + output,
                          .dc_output = gradients_.dc + output,
                          .dh = own(layer_.projected ? buffers.d_gated_h : buffers.dh, 0),
                          .dc = own(buffers.dc, 0),
                          .da = buffers.da.Row(at.place + row) + unit,
                          .db = buffers.db.Row(at.place + row) + unit,
                          .da_sums = sums(buffers.da_sums),
                          .db_sums = sums(buffers.db_sums),
                          .attention_terms = own(buffers.attention_terms, at.place),
                          .d_gated_h = own(buffers.d_gated_h, 0),
                          .gated_h = own(buffers.gated_h, at.place)});
    }
  }

  void Propagate(const Sequences& sequences, const Pending& at, Index unit, Index units, const Buffers& buffers) const {
    const bool ends_step = at.phase == phases_.begin();
    const Matrix total = (ends_step ? buffers.dh : buffers.d_gated_h).From(0, unit),
                 own = buffers.d_dropped.From(0, unit);
    const bool alone_in_step = batch_.lanes() == 1 && units == layer_.h_size();
    const Index first = at.phase->first_gate, alike = layer_.GatesAlike(*at.phase);
    for (Index gate = first; gate < first + at.phase->gates; gate += alike) {
      Team alone;
      Multiply(backend_, alone,
               {.rows = at.rows,
                .columns = units,
                .depth = alike * layer_.hidden,
                .compute = layer_.compute,
                .a = Operand::ByRows(buffers.db.From(at.place, gate * layer_.hidden)),
                .b = recurrent_kernels_[gate].From(0, unit),
                .out = layer_.dropout ? own : total,
                .start = layer_.dropout ? Start::kZero : at.phase->start,
                .needed_next = sequences.Records(alone_in_step && gate == first ? at.step - 1 : -1)});
      if (!layer_.dropout) break;
      for (Index row = 0; row < at.rows; ++row)
        sequences.Drop(backend_, at.first + row, gate, unit, own.From(row, 0), units);
      gate == first&& at.phase->start == Start::kZero
          ? backend_.convert(own, total, at.rows, units)
          : backend_.combine(BinaryOp::kAdd, total, 1, own, 1, at.rows, units);
    }
    for (Index row = 0; row < at.rows && ends_step && layer_.factors; ++row) {
      const auto scale = [&](Matrix state, Index count) {
        sequences.Scale(backend_, at.first + row, at.step, state, count);
      };
      scale(buffers.dh.From(row, unit), units);
      if (!layer_.projected || unit == 0) scale(buffers.dc.From(row, unit), layer_.projected ? layer_.hidden : units);
    }
    for (Index row = 0; row < at.rows && ends_step && layer_.resets; ++row) {
      if (sequences.IsCut(at.first + row, at.step)) Cut(row, unit, units, buffers);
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
        sequences.FetchStep(row + 2, step, layer_.x, inputs, inputs);
        backend_.convert({layer_.x + sequences.Position(row, step) * inputs}, buffers.gathered.From(place, 0), 1,
                         inputs);
      });
      add(buffers.gathered, inputs, buffers.da, width_, dkernel_.Part(part.index));
    }
    if (drecurrent_kernel_) {
      sequences.ForEach(part.team, chunk, [&](Index row, Index step, Index place) {
        sequences.FetchStep(row + 2, step - 1, layer_.h, layer_.h_size(), layer_.h_size());
        CopyEnteringState(sequences, row, step, buffers.gathered.From(place, 0));
      });
      for (const Phase& phase : phases_) {
        const Matrix in = &phase == phases_.begin() ? buffers.gathered : buffers.gated_h;
        const Index alike = layer_.GatesAlike(phase);
        for (Index gate = phase.first_gate; gate < phase.first_gate + phase.gates; gate += alike) {
          if (layer_.dropout) {
            sequences.ForEach(part.team, chunk, [&](Index row, Index, Index place) {
              backend_.convert(in.From(place, 0), buffers.dropped.From(place, 0), 1, layer_.h_size());
              sequences.Drop(backend_, row, gate, 0, buffers.dropped.From(place, 0), layer_.h_size());
            });
          }
          add(layer_.dropout ? buffers.dropped : in, layer_.h_size(), buffers.db.From(0, gate * hidden), alike * hidden,
              drecurrent_kernel_.Part(part.index).From(0, gate * hidden));
        }
      }
    }
    if (dprojection_) add(buffers.gated_h, hidden, buffers.dprojected, layer_.projected, dprojection_.Part(part.index));
    part.start = Start::kAdd;
  }

  void AddBiasGradients(Part& part, Index rows, const Buffers& buffers) const {
    const auto add = [&](Matrix terms, Index columns, const BiasSum& total) {
      if (double* const sums = total.Part(part.index))
        backend_.epilogue_gradient({}, {.dy = terms, .dbias = sums}, rows, columns);
    };
    add(buffers.da_sums, width_, dbias_);
    add(buffers.db_sums, width_, drecurrent_bias_);
    add(buffers.da_sums.From(0, width_), layer_.cell.peepholes * layer_.hidden, dpeepholes_);
  }

  // The outputs hold h at least as exactly as the product saw it, so the record need not.
  void CopyEnteringState(const Sequences& sequences, Index row, Index step, Matrix to) const {
    const Index size = layer_.h_size();
    if (sequences.IsCut(row, step) || (step == 0 && !layer_.initial_h)) {
      Zero(to, 0, 0, size);
    } else if (step == 0) {
      std::copy_n(layer_.initial_h + sequences[row].index * size, size, to.origin.as<float>());
    } else {
      backend_.convert({layer_.h + sequences.Position(row, step - 1) * size}, to, 1, size);
    }
    if (layer_.factors) sequences.Scale(backend_, row, step, to, size);
  }

  void WriteInputGradient(Team& team, const Sequences& sequences, const Sequences::Chunk& chunk,
                          const Buffers& buffers) const {
    const Index inputs = layer_.inputs;
    const Matrix dx = layer_.HasKernel() ? buffers.gathered : buffers.da;
    Multiply(backend_, team,
             {.rows = chunk.rows(),
              .columns = layer_.HasKernel() ? inputs : 0,
              .depth = width_,
              .compute = layer_.compute,
              .a = Operand::ByRows(buffers.da),
              .b = kernel_.From(0, 0),
              .out = buffers.gathered});
    sequences.ForEach(team, chunk, [&](Index row, Index step, Index place) {
      sequences.FetchStep(row + 2, step, gradients_.dx, inputs, inputs);
      backend_.convert(dx.From(place, 0), {gradients_.dx + sequences.Position(row, step) * inputs}, 1, inputs);
    });
  }

  void WriteAttentionGradient(Team& team, const Sequences& sequences, const Sequences::Chunk& chunk,
                              const Buffers& buffers) const {
    Multiply(backend_, team,
             {.rows = chunk.rows(),
              .columns = 1,
              .depth = layer_.hidden,
              .compute = Type::kF32,
              .a = Operand::ByRows(buffers.attention_terms),
              .b = Operand::ByRows({{const_cast<float*>(ones_.data())}, layer_.hidden}),
              .out = buffers.gathered});
    sequences.ForEach(team, chunk, [&](Index row, Index step, Index place) {
      gradients_.dattention.as<float>()[sequences.Position(row, step)] = *buffers.gathered.Row(place).as<float>();
    });
  }

  const Backend& backend_;
  const Recurrent& layer_;
  const RecurrentGradients& gradients_;
  const Index width_;
  const List<Phase> phases_;
  const Batch batch_;
  const Weights kernel_, recurrent_kernels_[4], projection_;  // Transposed; the recurrent kernels by their first gate.
  const GradientSum dkernel_, drecurrent_kernel_, dprojection_;
  const BiasSum dbias_, drecurrent_bias_, dpeepholes_;
  const std::vector<float> ones_;
};

}  // namespace

void RecurrentBackward(const Backend& backend, Team& team, const Recurrent& layer,
                       const RecurrentGradients& gradients) {
  Backward(backend, team, layer, gradients).Run(team);
}

}  // namespace jax_xsmm
