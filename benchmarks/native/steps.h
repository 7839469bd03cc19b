// Training steps of single layers on random arrays, without XLA.
#pragma once

#include <xmmintrin.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <functional>
#include <random>
#include <string_view>

#include "base/scratch.h"
#include "layers/conv/conv.h"
#include "layers/dense/dense.h"
#include "layers/recurrent/recurrent.h"

namespace jax_xsmm {

// As XLA does.
inline void FlushDenormals() { _mm_setcsr(_mm_getcsr() | 0x8040); }

inline double Seconds(FunctionRef<void()> body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

struct Step {
  double forward_multiply_adds;
  std::function<void(Team&)> run;
};

// It owns the arrays of the steps that it makes.
class Steps {
 public:
  Steps(const Backend& backend, Type type) : backend_(backend), type_(type) {}

  Step OfDense(Index rows, Index inputs, Index outputs) {
    const Pointer y = Array(rows * outputs);
    const float* const bias = Floats(outputs);
    const Dense forward{rows, inputs, outputs, type_, Activation::kRelu, Array(rows * inputs), Kernel(inputs, outputs),
                        {}};
    Dense backward = forward;
    backward.kept = y;
    const DenseGradients gradients{
        Array(rows * outputs), Array(rows * inputs), Array(inputs * outputs), {Floats(outputs)}};
    return {double(rows) * inputs * outputs, [=, this](Team& team) {
              DenseForward(backend_, team, forward, bias, y);
              DenseBackward(backend_, team, backward, gradients);
            }};
  }

  // With as many inputs as units.
  Step OfCell(std::string_view name, Index steps, Index rows, Index size) {
    const Cell& cell = *std::ranges::find(backend_.cells, name, &Cell::name);
    const Index width = cell.gates * size, elements = steps * rows * size;
    const Recurrent layer{.cell = cell,
                          .compute = type_,
                          .rows = rows,
                          .steps = steps,
                          .inputs = size,
                          .hidden = size,
                          .x = Array(elements),
                          .kernel = Kernel(size, width),
                          .recurrent_kernel = Kernel(size, width),
                          .h = Array(elements),
                          .record = Floats(cell.slots * elements)};
    RecurrentForwardArrays arrays{};
    arrays.bias = Floats(width), arrays.final_h = Floats(rows * size);
    RecurrentGradients gradients{};
    gradients.dh = Array(elements), gradients.dx = Array(elements), gradients.dbias = {Floats(width)};
    gradients.dkernel = Array(size * width), gradients.drecurrent_kernel = Array(size * width);
    return {2.0 * elements * width, [=, this](Team& team) {
              RecurrentForward(backend_, team, layer, arrays);
              RecurrentBackward(backend_, team, layer, gradients);
            }};
  }

  // 3 x 3 and padded, on square images, with as many outputs as inputs.
  Step OfConv(Index batch, Index side, Index channels, Index stride) {
    const Axis axis{.input = side, .output = CeilDiv(side, stride), .window = 3, .stride = stride, .padding = 1};
    const Geometry geometry{batch, {{}, axis, axis}};
    const Index inputs = geometry.inputs() * channels, outputs = geometry.outputs() * channels;
    const Index weights = geometry.places() * channels * channels;
    const Pointer y = Array(outputs);
    const float* const bias = Floats(channels);
    const Conv forward{geometry,       1, channels, channels, type_, false, Activation::kRelu, Array(inputs),
                       Array(weights), {}};
    Conv backward = forward;
    backward.kept = y;
    const ConvGradients gradients{Array(outputs), Array(outputs), Array(inputs), Array(weights), {Floats(channels)}};
    return {double(geometry.outputs()) * weights, [=, this](Team& team) {
              ConvForward(backend_, team, forward, bias, y);
              ConvBackward(backend_, team, backward, gradients);
            }};
  }

 private:
  float* Floats(Index size) {
    float* const values = arrays_.emplace_back(size).as();
    std::generate_n(values, size, [&] { return std::normal_distribution<float>(0, 0.05)(random_); });
    return values;
  }
  Pointer Array(Index size) {
    const Pointer array = arrays_.emplace_back(size, type_).pointer();
    backend_.convert({{Floats(size)}}, {array}, 1, size);
    arrays_.pop_back();
    return array;
  }
  Operand Kernel(Index rows, Index columns) { return Operand::ByColumns({Array(rows * columns), columns}); }

  const Backend& backend_;
  const Type type_;
  std::mt19937 random_;
  std::deque<Scratch> arrays_;
};

}  // namespace jax_xsmm
