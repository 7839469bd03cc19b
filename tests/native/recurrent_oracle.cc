// Only the cells' equations are written here. A tape differentiates them, so no derivative is shared with the layers.
#include "recurrent_oracle.h"

#include <algorithm>
#include <deque>
#include <functional>

#include "harness.h"

namespace jax_xsmm {
namespace {

// Part of an array, and of its gradient.
struct Span {
  double *value, *gradient;
  Index size;

  Span Part(Index first, Index count) const { return {value + first, gradient + first, count}; }
  Span Row(Index row, Index width) const { return Part(row * width, width); }
  Values values() const { return {value, value + size}; }
  Values gradients() const { return {gradient, gradient + size}; }
};

class Tape {
 public:
  Span Constant(Index size, double value = 0) { return Variable(Values(size, value)); }
  Span Variable(const std::optional<Array>& array, Index size) {
    return Variable(array ? array->values : Values(size));
  }
  Span Variable(Values values) {
    const Index size = values.size();
    return {storage_.emplace_back(std::move(values)).data(), storage_.emplace_back(size).data(), size};
  }

  // to += factor * from.
  void Accumulate(Span to, Span from, double factor = 1) {
    for (Index i = 0; i < to.size; ++i) to.value[i] += factor * from.value[i];
    steps_.push_back([=] {
      for (Index i = 0; i < to.size; ++i) from.gradient[i] += factor * to.gradient[i];
    });
  }

  Span Add(Span a, Span b, double factor = 1) {
    const Span sum = Constant(a.size);
    Accumulate(sum, a), Accumulate(sum, b, factor);
    return sum;
  }

  Span Times(Span a, Span b) {
    const Span product = Constant(a.size);
    for (Index i = 0; i < a.size; ++i) product.value[i] = a.value[i] * b.value[i];
    steps_.push_back([=] {
      for (Index i = 0; i < a.size; ++i) {
        a.gradient[i] += product.gradient[i] * b.value[i], b.gradient[i] += product.gradient[i] * a.value[i];
      }
    });
    return product;
  }

  Span Activate(Activation activation, Span z) {
    const Span y = Constant(z.size);
    for (Index i = 0; i < z.size; ++i) y.value[i] = Activated(activation, z.value[i]).value;
    steps_.push_back([=] {
      for (Index i = 0; i < z.size; ++i) z.gradient[i] += y.gradient[i] * Activated(activation, z.value[i]).slope;
    });
    return y;
  }

  // x @ kernel + bias, where what meets the kernel is rounded to `compute`.
  Span Affine(Span x, Span kernel, Span bias, Type compute) {
    const Span y = Constant(bias.size);
    const Values seen = Rounded(x.values(), compute);
    for (Index k = 0; k < x.size; ++k) {
      for (Index i = 0; i < y.size; ++i) y.value[i] += seen[k] * kernel.value[k * y.size + i];
    }
    steps_.push_back([=] {
      const Values dy = Rounded(y.gradients(), compute);
      for (Index k = 0; k < x.size; ++k) {
        for (Index i = 0; i < y.size; ++i) {
          x.gradient[k] += dy[i] * kernel.value[k * y.size + i];
          kernel.gradient[k * y.size + i] += dy[i] * seen[k];
        }
      }
    });
    return Add(y, bias);
  }

  void RunBackwards() {
    for (; !steps_.empty(); steps_.pop_back()) steps_.back()();
  }

 private:
  std::deque<Values> storage_;
  std::vector<std::function<void()>> steps_;
};

class Oracle : Tape {
 public:
  explicit Oracle(const RecurrentInputs& in) : in_(in) {}

  RecurrentOutputs Run() {
    for (Index row = 0; row < in_.rows; ++row) RunRow(row);
    for (const auto& [output, incoming] : {std::pair(h_, &in_.dh), std::pair(c_, &in_.dc),
                                           std::pair(final_h_, &in_.dfinal_h), std::pair(final_c_, &in_.dfinal_c)}) {
      if (*incoming) std::copy_n((*incoming)->values.begin(), output.size, output.gradient);
    }
    RunBackwards();
    return {h_.values(),
            c_.values(),
            final_h_.values(),
            final_c_.values(),
            x_.gradients(),
            kernel_.gradients(),
            recurrent_.gradients(),
            bias_.gradients(),
            recurrent_bias_.gradients(),
            initial_h_.gradients(),
            initial_c_.gradients()};
  }

 private:
  struct State {
    Span h, c;
  };

  Span Sigmoid(Span z) { return Activate(kSigmoid, z); }
  Span Tanh(Span z) { return Activate(kTanh, z); }

  Span Recur(Span h, Index row) {
    if (!in_.dropout) return Affine(h, recurrent_, recurrent_bias_, in_.compute);
    const Span sums = Constant(width_);
    for (Index gate = 0; gate < GatesOf(in_.cell); ++gate) {
      const Span dropped = Times(h, dropout_.Row(row * in_.dropouts + gate % in_.dropouts, hidden_));
      Accumulate(sums.Row(gate, hidden_), Affine(dropped, recurrent_, recurrent_bias_, in_.compute).Row(gate, hidden_));
    }
    return sums;
  }

  State Step(Span x, State old, Index row) {
    const auto recur = [&](Span h) { return Recur(h, row); };
    const Span a = in_.projected ? Add(x, bias_) : Affine(x, kernel_, bias_, in_.compute);
    const Span b = recur(old.h), both = Add(a, b);
    const auto gate = [&](Span gates, Index index) { return gates.Row(index, hidden_); };
    if (in_.cell == CellKind::kRnn) return {Activate(in_.activation, both), old.c};
    if (in_.cell == CellKind::kLstm) {
      const Span forget = Sigmoid(Add(gate(both, 1), Constant(hidden_, in_.forget_bias)));
      const Span c = Add(Times(forget, old.c), Times(Sigmoid(gate(both, 0)), Tanh(gate(both, 2))));
      return {Times(Sigmoid(gate(both, 3)), Tanh(c)), c};
    }
    const Span reset = Sigmoid(gate(both, 0)), update = Sigmoid(gate(both, 1));
    const Span recalled = in_.cell == CellKind::kGru ? Times(reset, gate(b, 2)) : gate(recur(Times(reset, old.h)), 2);
    const Span candidate = Tanh(Add(gate(a, 2), recalled));
    return {Add(candidate, Times(update, Add(old.h, candidate, -1))), old.c};
  }

  void RunRow(Index row) {
    const Index length = in_.lengths ? std::clamp<Index>((*in_.lengths)[row], 0, in_.steps) : in_.steps;
    const State zeros{Constant(hidden_), Constant(hidden_)};
    State state{initial_h_.Row(row, hidden_), initial_c_.Row(row, hidden_)};
    for (Index step = 0; step < length; ++step) {
      const Index time = in_.reverse ? length - 1 - step : step;
      const Index at = in_.time_major ? time * in_.rows + row : row * in_.steps + time;
      const bool reset = in_.resets && (*in_.resets)[at];
      if (in_.factors) {
        const Span factor = Constant(hidden_, (*in_.factors)[at]);
        state = {Times(state.h, factor), Times(state.c, factor)};
      }
      state = Step(x_.Row(at, in_.inputs), reset && !in_.reverse ? zeros : state, row);
      Accumulate(h_.Row(at, hidden_), state.h), Accumulate(c_.Row(at, hidden_), state.c);
      if (reset && in_.reverse) state = zeros;
    }
    Accumulate(final_h_.Row(row, hidden_), state.h), Accumulate(final_c_.Row(row, hidden_), state.c);
  }

  const RecurrentInputs& in_;
  const Index hidden_ = in_.hidden, width_ = GatesOf(in_.cell) * hidden_, states_ = in_.rows * hidden_;
  const Span x_ = Variable(in_.x.values);
  const Span kernel_ = Variable(Rounded(in_.kernel.values, in_.compute));
  const Span recurrent_ = Variable(Rounded(in_.recurrent_kernel.values, in_.compute));
  const Span bias_ = Variable(in_.bias, width_), recurrent_bias_ = Variable(in_.recurrent_bias, width_);
  const Span initial_h_ = Variable(in_.initial_h, states_), initial_c_ = Variable(in_.initial_c, states_);
  const Span dropout_ = Variable(in_.dropout, 0);
  const Span h_ = Constant(in_.steps * states_), c_ = Constant(in_.steps * states_);
  const Span final_h_ = Constant(states_), final_c_ = Constant(states_);
};

}  // namespace

RecurrentOutputs RecurrentOracle(const RecurrentInputs& inputs) { return Oracle(inputs).Run(); }

}  // namespace jax_xsmm
