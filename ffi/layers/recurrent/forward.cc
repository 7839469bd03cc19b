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
        kernel_(backend, team, layer.kernel, {layer.inputs, layer.hidden, layer.IsProjected() ? 0 : gates_},
                IfPacked(Weights::FormatFor(backend, layer.compute, layer.rows * layer.steps))),
        recurrent_kernel_(backend, team, layer.recurrent_kernel, {layer.hidden, layer.hidden, gates_},
                          IfPacked(batch_.format())),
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
  };

  // A step or two does not pay for packing. Both kernels must agree, though, on where the gates lie.
  std::optional<Format> IfPacked(Format format) const {
    if (layer_.steps > 2 || layer_.kernel.in_panels || layer_.recurrent_kernel.in_panels) return format;
    return {};
  }

  void Run(Team& team, const Sequences& sequences) const {
    const Index rows = sequences.count(), capacity = sequences.chunk_capacity(), inputs = layer_.inputs;
    const Index state_stride = PaddedStride(layer_.hidden),
                gates_stride = PaddedStride(gates_ * recurrent_kernel_.gate_stride());
    const Scratch states(4 * rows * state_stride), sums((rows + capacity) * gates_stride);
    const Scratch x_buffer(!layer_.IsProjected() * capacity * PaddedStride(inputs), layer_.x.type);
    const auto state = [&](Index index) {
      return Matrix{states.pointer() + index * rows * state_stride, state_stride};
    };
    const Matrix b{sums.pointer(), gates_stride}, a = b.From(rows, 0), x{x_buffer.pointer(), PaddedStride(inputs)};
    sequences.LoadState(layer_.initial_h, state(0));
    sequences.LoadState(arrays_.initial_c, state(2));

    const std::vector<Index> boundaries = sequences.ChunkBoundaries();
    for (size_t i = 1; i < boundaries.size(); ++i) {
      const Sequences::Chunk chunk = sequences.ChunkOf(boundaries[i - 1], boundaries[i]);
      ProjectInputs(team, sequences, chunk, x, a);
      for (Index offset = 0; offset < chunk.steps(); ++offset) {
        const Index step = chunk.first_step + offset;
        // Threads still read the old h while others write the new one, so the two take turns.
        const Buffers buffers{
            a.From(chunk.starts[offset], 0), b, state(2), state(step % 2), state(1 - step % 2), state(3)};
        Step(team, sequences, step, chunk.Running(offset), buffers);
      }
    }

    for (Index row = 0; row < rows; ++row) {
      const Matrix h = state(sequences[row].length % 2);
      if (sequences.IsCutAtEnd(row)) ZeroState(row, h, state(2), 0, layer_.hidden);
      sequences.StoreState(h, row, arrays_.final_h);
      sequences.StoreState(state(2), row, arrays_.final_c);
    }
    sequences.ZeroPadding(layer_.h, layer_.hidden);
    sequences.ZeroPadding(arrays_.c, layer_.hidden);
    sequences.ZeroUnusedRecords();
  }

  void ProjectInputs(Team& team, const Sequences& sequences, const Sequences::Chunk& chunk, Matrix x, Matrix a) const {
    const Index inputs = layer_.inputs, hidden = layer_.hidden;
    sequences.ForEach(team, chunk, [&](Index row, Index step, Index place) {
      const Pointer own = layer_.x + sequences.Position(row, step) * inputs;
      if (layer_.IsProjected()) {
        backend_.convert({own, hidden}, {a.Row(place), recurrent_kernel_.gate_stride()}, gates_, hidden);
      } else if (inputs) {
        std::memcpy(x.Row(place).data, own.data, inputs * SizeOf(own.type));
      }
    });
    if (!layer_.IsProjected()) Project(team, x, chunk.rows(), inputs, kernel_, 0, gates_, 0, hidden, a);
  }

  // out = in @ weights, for a range of units of some gates.
  void Project(Team& team, Matrix in, Index rows, Index depth, const Weights& weights, Index first_gate, Index gates,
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
      if (sequences.IsCut(row, step)) ZeroState(row, buffers.h, buffers.c, 0, hidden);
    }
    const List<Phase> phases = layer_.cell.phases;
    for (const Phase& phase : phases) {
      const Matrix in = &phase == phases.begin() ? buffers.h : buffers.gated_h;
      const Matrix out = &phase + 1 == phases.end() ? buffers.next_h : buffers.gated_h;
      ForEachUnitRange(team, layer_, rows, [&](Index unit, Index units) {
        Team alone;
        Project(alone, in, rows, hidden, recurrent_kernel_, phase.first_gate, phase.gates, unit, units, buffers.b,
                sequences.Records(step, units));
        for (Index row = 0; row < rows; ++row) {
          const auto own = [&](const Matrix& buffer) { return buffer.origin.as<float>() + row * buffer.stride + unit; };
          const Index output = sequences.Position(row, step) * hidden + unit;
          phase.step({.units = units,
                      .hidden = hidden,
                      .activation = layer_.activation,
                      .a = own(buffers.a),
                      .b = own(buffers.b),
                      .gate_stride = recurrent_kernel_.gate_stride(),
                      .bias = &biases_[unit],
                      .recurrent_bias = &biases_[gates_ * hidden + unit],
                      .h = own(buffers.h),
                      .next_h = own(out),
                      .c = own(buffers.c),
                      .record = layer_.record ? sequences.Record(row, step) + unit : nullptr,
                      .h_output = layer_.h + output,
                      .c_output = arrays_.c + output});
        }
      });
    }
  }

  const Backend& backend_;
  const Recurrent& layer_;
  const RecurrentForwardArrays& arrays_;
  const Index gates_;
  const Batch batch_;
  const Weights kernel_, recurrent_kernel_;
  std::vector<float> biases_;
};

}  // namespace

void RecurrentForward(const Backend& backend, Team& team, const Recurrent& layer,
                      const RecurrentForwardArrays& arrays) {
  if (layer.rows > 0 && layer.hidden > 0) Forward(backend, team, layer, arrays).Run(team);
}

}  // namespace jax_xsmm
