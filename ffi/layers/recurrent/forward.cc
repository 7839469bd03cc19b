#include <algorithm>
#include <cstring>

#include "gemm/blocking.h"
#include "gemm/gemm.h"
#include "gemm/weights.h"
#include "layers/recurrent/sequences.h"

namespace jax_xsmm {
namespace {

class Forward {
 public:
  Forward(const Backend& backend, Team& team, const Recurrent& layer, const RecurrentForwardArrays& arrays)
      : backend_(backend),
        layer_(layer),
        arrays_(arrays),
        gates_(layer.cell.gates),
        batch_(backend, layer, team.size()),
        kernel_(backend, team, layer.kernel, {layer.inputs, layer.hidden, layer.HasKernel() ? gates_ : 0, true},
                layer.HasKernel() ? layer.IfPacked(Weights::FormatFor(backend, layer.compute, layer.rows * layer.steps))
                                  : std::nullopt),
        recurrent_kernel_(backend, team, layer.recurrent_kernel,
                          {layer.h_size(), layer.hidden, gates_,
                           layer.hidden <= kPanel && layer.GatesAlike(layer.cell.phases[0]) == gates_},
                          layer.IfPacked(batch_.format())),
        projection_(backend, team, layer.projection, {layer.hidden, layer.projected}, layer.IfPacked(batch_.format())),
        biases_(2 * gates_ * layer.hidden) {
    const Index width = gates_ * layer.hidden;
    if (arrays.bias) std::copy_n(arrays.bias, width, biases_.begin());
    if (arrays.recurrent_bias) std::copy_n(arrays.recurrent_bias, width, biases_.begin() + width);
    for (Index i = 0; i < layer.hidden && layer.cell.forget_gate >= 0; ++i)
      biases_[layer.cell.forget_gate * layer.hidden + i] += arrays.forget_bias;
  }

  void Run(Team& team) const {
    team.Split(batch_.parts(), [&](Index part, Team& share) {
      batch_.ForEachSequences(part, [&](const Sequences& sequences) { Run(share, sequences); });
    });
  }

 private:
  struct Buffers {
    Matrix a, b, c, h, next_h, gated_h;
    Matrix dropped;  // The product's operands, one after another.
  };

  void Run(Team& team, const Sequences& sequences) const {
    const Index rows = sequences.count(), capacity = sequences.chunk_capacity();
    const Index state_stride = PaddedStride(std::max(layer_.hidden, layer_.h_size()));
    const Index gates_stride = PaddedStride(gates_ * std::max(kernel_.gate_stride(), recurrent_kernel_.gate_stride()));
    const Scratch states((4 + layer_.dropouts) * rows * state_stride), sums((rows + capacity) * gates_stride);
    const Index x_stride = PaddedStride(layer_.inputs, layer_.x.type);
    const Scratch x_buffer(layer_.HasKernel() * capacity * x_stride, layer_.x.type);
    const auto state = [&](Index index) {
      return Matrix{states.pointer() + index * rows * state_stride, state_stride};
    };
    const Matrix b{sums.pointer(), gates_stride}, a = b.From(rows, 0), x{x_buffer.pointer(), x_stride};
    sequences.LoadState(layer_.initial_h, state(0), layer_.h_size());
    sequences.LoadState(arrays_.initial_c, state(2), layer_.hidden);

    const std::vector<Index> boundaries = sequences.ChunkBoundaries();
    for (size_t i = 1; i < boundaries.size(); ++i) {
      const Sequences::Chunk chunk = sequences.ChunkOf(boundaries[i - 1], boundaries[i]);
      MultiplyInputs(team, sequences, chunk, x, a);
      for (Index offset = 0; offset < chunk.steps(); ++offset) {
        const Index step = chunk.first_step + offset;
        // Threads still read the old h while others write the new one, so the two take turns.
        const Buffers buffers{
            a.From(chunk.starts[offset], 0), b, state(2), state(step % 2), state(1 - step % 2), state(3), state(4)};
        Step(team, sequences, step, chunk.Running(offset), buffers);
      }
    }

    for (Index row = 0; row < rows; ++row) {
      const Matrix h = state(sequences[row].length % 2);
      if (sequences.IsCutAtEnd(row)) Cut(row, h, state(2));
      sequences.StoreState(h, row, arrays_.final_h, layer_.h_size());
      sequences.StoreState(state(2), row, arrays_.final_c, layer_.hidden);
    }
    sequences.ZeroPadding(layer_.h, layer_.h_size());
    sequences.ZeroPadding(arrays_.c, layer_.hidden);
    if (!arrays_.of_tangents) sequences.ZeroUnusedRecords();
  }

  void Cut(Index row, Matrix h, Matrix c) const { Zero(h, row, 0, layer_.h_size()), Zero(c, row, 0, layer_.hidden); }

  void MultiplyInputs(Team& team, const Sequences& sequences, const Sequences::Chunk& chunk, Matrix x, Matrix a) const {
    const Index inputs = layer_.inputs, hidden = layer_.hidden;
    sequences.ForEach(team, chunk, [&](Index row, Index step, Index place) {
      sequences.FetchStep(row + 2, step, layer_.x, inputs, inputs);
      const Pointer own = layer_.x + sequences.Position(row, step) * inputs;
      if (!layer_.HasKernel()) {
        backend_.convert({own}, a.From(place, 0), 1, inputs);
      } else if (inputs) {
        std::memcpy(x.Row(place).data, own.data, inputs * SizeOf(own.type));
      }
    });
    if (layer_.HasKernel()) Product(team, x, chunk.rows(), inputs, kernel_, 0, gates_, 0, hidden, a);
  }

  // out = in @ weights, for a range of units of some gates.
  void Product(Team& team, Matrix in, Index rows, Index depth, const Weights& weights, Index first_gate, Index gates,
               Index unit, Index units, Matrix out, std::span<const char> needed_next = {}) const {
    const Index gates_at_once = units == layer_.hidden ? gates : 1;
    for (Index gate = first_gate; gate < first_gate + gates; gate += gates_at_once) {
      Multiply(backend_, team,
               {.rows = rows,
                .columns = (gates_at_once - 1) * weights.gate_stride() + units,
                .depth = depth,
                .compute = layer_.compute,
                .a = Operand::ByRows(in),
                .b = weights.From(gate, unit),
                .out = out.From(0, gate * weights.gate_stride() + unit),
                .needed_next = needed_next});
    }
  }

  void Step(Team& team, const Sequences& sequences, Index step, Index rows, const Buffers& buffers) const {
    const Index hidden = layer_.hidden;
    for (Index row = 0; row < rows && layer_.resets; ++row) {
      if (sequences.IsCut(row, step)) Cut(row, buffers.h, buffers.c);
    }
    for (Index row = 0; row < rows && layer_.factors; ++row) {
      sequences.Scale(backend_, row, step, buffers.h.From(row, 0), layer_.h_size());
      sequences.Scale(backend_, row, step, buffers.c.From(row, 0), hidden);
    }
    const List<Phase> phases = layer_.cell.phases;
    for (const Phase& phase : phases) {
      const Matrix in = &phase == phases.begin() ? buffers.h : buffers.gated_h;
      const Matrix out = &phase + 1 == phases.end() && !layer_.projected ? buffers.next_h : buffers.gated_h;
      const Index alike = layer_.GatesAlike(phase);
      const auto take_step = arrays_.of_tangents ? phase.tangent : phase.step;
      const auto operand = [&](Index gate) { return layer_.dropout ? buffers.dropped.From(gate * rows, 0) : in; };
      for (Index gate = 0; gate < phase.gates && layer_.dropout; gate += alike) {
        backend_.convert(in, operand(gate), rows, layer_.h_size());
        for (Index row = 0; row < rows; ++row) {
          sequences.Drop(backend_, row, phase.first_gate + gate, 0, operand(gate).From(row, 0), layer_.h_size());
        }
      }
      ForEachUnitRange(team, layer_, rows, hidden, [&](Index unit, Index units) {
        const std::span<const char> records = sequences.Records(units == hidden ? step : -1);
        Team alone;
        for (Index gate = 0; gate < phase.gates; gate += alike) {
          Product(alone, operand(gate), rows, layer_.h_size(), recurrent_kernel_, phase.first_gate + gate, alike, unit,
                  units, buffers.b, gate ? std::span<const char>() : records);
        }
        for (Index row = 0; row < rows; ++row) {
          const auto own = [&](const Matrix& buffer) { return buffer.origin.as<float>() + row * buffer.stride + unit; };
          const Index position = sequences.Position(row, step), output = position * hidden + unit;
          if (!layer_.projected) sequences.FetchStep(row, step + 1, layer_.h + unit, hidden, units);
          take_step({.units = units,
                     .hidden = hidden,
                     .activation = layer_.activation,
                     .a = own(buffers.a),
                     .b = own(buffers.b),
                     .a_gate_stride = kernel_.gate_stride(),
                     .b_gate_stride = recurrent_kernel_.gate_stride(),
                     .bias = &biases_[unit],
                     .recurrent_bias = &biases_[gates_ * hidden + unit],
                     .peepholes = layer_.peepholes ? layer_.peepholes + unit : nullptr,
                     .attention = layer_.attention ? layer_.attention[position] : 0,
                     .h = own(buffers.h),
                     .next_h = own(out),
                     .c = own(buffers.c),
                     .record = layer_.record ? sequences.Record(row, step) + unit : nullptr,
                     .h_output = layer_.projected ? Pointer{} : layer_.h + output,
                     .c_output = arrays_.c + output});
        }
      });
    }
    if (layer_.projected) Project(team, sequences, step, rows, buffers);
  }

  void Project(Team& team, const Sequences& sequences, Index step, Index rows, const Buffers& buffers) const {
    ForEachUnitRange(team, layer_, rows, layer_.projected, [&](Index unit, Index units) {
      Team alone;
      Product(alone, buffers.gated_h, rows, layer_.hidden, projection_, 0, 1, unit, units, buffers.next_h);
      for (Index row = 0; row < rows && layer_.h; ++row) {
        const Pointer output = layer_.h + sequences.Position(row, step) * layer_.projected + unit;
        backend_.convert(buffers.next_h.From(row, unit), {output}, 1, units);
      }
    });
  }

  const Backend& backend_;
  const Recurrent& layer_;
  const RecurrentForwardArrays& arrays_;
  const Index gates_;
  const Batch batch_;
  const Weights kernel_, recurrent_kernel_, projection_;
  std::vector<float> biases_;
};

}  // namespace

void RecurrentForward(const Backend& backend, Team& team, const Recurrent& layer,
                      const RecurrentForwardArrays& arrays) {
  if (layer.rows > 0 && layer.hidden > 0) Forward(backend, team, layer, arrays).Run(team);
}

}  // namespace jax_xsmm
