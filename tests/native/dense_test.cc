#include "layers/dense/dense.h"

#include <algorithm>
#include <cmath>

#include "epilogue_oracle.h"
#include "gemm/compressed_kernel.h"
#include "layers/dense/members.h"

namespace jax_xsmm {
namespace {

constexpr double kTolerance = 2e-5;
constexpr double kRoundedTolerance = 1e-2;  // A computed value that is near a tie may round to either bfloat16.

enum class Layout { kPlain, kTransposed, kPacked, kCompressed };

Operand TransposedKernel(Memory& memory, const Array& kernels, Index inputs, Index outputs) {
  return Operand::ByRows({memory.Input(Array{kernels.type, Transposed(kernels.values, inputs, outputs)}), inputs});
}

struct Compressed {
  Array masks{Type::kU16, {}}, values{Type::kBf16, {}};

  Compressed(const Array& kernel, Index rows, Index columns) {
    for (Index first = 0; first < columns; first += kPanel) {
      for (Index row = 0; row < rows; ++row) {
        double& mask = masks.values.emplace_back(0);
        for (Index column = first; column < std::min(columns, first + kPanel); ++column) {
          if (kernel[row * columns + column] == 0) continue;
          mask += 1 << (column - first);
          values.values.push_back(kernel[row * columns + column]);
        }
      }
    }
  }
};

class DenseCase {
 public:
  DenseCase(Random& random, std::array<Index, 3> sizes)
      : rows_(sizes[0]),
        inputs_(sizes[1]),
        outputs_(sizes[2]),
        compute_(random.FloatType()),
        layout_(
            random.Pick({Layout::kPlain, Layout::kPlain, Layout::kTransposed, Layout::kPacked, Layout::kCompressed})),
        x_(random.Floats(rows_ * inputs_, random.FloatType())),
        kernel_(DrawKernel(random)),
        dy_(random.Floats(rows_ * outputs_, random.FloatType())),
        epilogue_(random, MatrixProduct(Seen(x_.values), Seen(kernel_.values), rows_, inputs_, outputs_), outputs_,
                  dy_) {}

  void CheckForward(const Scope& scope, Random& random) const {
    const Type type = random.FloatType();
    ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
      const Pointer y = memory.Output(epilogue_.y.size(), type);
      const Epilogue steps = epilogue_.Forward(memory);
      WithLayer(backend, team, memory, layout_ == Layout::kPacked, steps,
                [&](const Dense& dense) { DenseForward(backend, team, dense, y); });
      ExpectClose("y", y, epilogue_.y, kTolerance);
      epilogue_.ExpectSaved(steps, kTolerance);
    });
  }

  void CheckBackward(const Scope& scope, Random& random) const {
    const Values dz = Seen(epilogue_.dsums);
    const Values dx = MatrixProduct(dz, Seen(kernel_.values), rows_, outputs_, inputs_, Transpose::kRight);
    const Values dkernel = MatrixProduct(Seen(x_.values), dz, inputs_, rows_, outputs_, Transpose::kLeft);

    const double tolerance = compute_ == Type::kF32 || epilogue_.OnlyMasks() ? kTolerance : kRoundedTolerance;
    const bool wants_dx = !random.OneIn(4), wants_dkernel = !random.OneIn(4), transposes = random.OneIn(3);
    ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
      const DenseGradients gradients{memory.Input(dy_), memory.OutputIf(wants_dx, x_.size(), x_.type),
                                     memory.OutputIf(wants_dkernel, kernel_.size(), kernel_.type),
                                     epilogue_.Gradients(memory), transposes};
      WithLayer(backend, team, memory, false, epilogue_.Backward(memory),
                [&](const Dense& dense) { DenseBackward(backend, team, dense, gradients); });
      ExpectClose("dx", gradients.dx, dx, tolerance);
      ExpectClose("dkernel", gradients.dkernel, transposes ? Transposed(dkernel, inputs_, outputs_) : dkernel,
                  tolerance);
      epilogue_.ExpectGradients(gradients.epilogue, kTolerance);
    });
  }

 private:
  Array DrawKernel(Random& random) const {
    const bool only_bf16 = layout_ == Layout::kCompressed || (layout_ == Layout::kPacked && compute_ == Type::kBf16);
    Array kernel =
        random.Floats(inputs_ * outputs_, only_bf16 ? Type::kBf16 : random.FloatType(), 3 / std::sqrt(inputs_ + 1));
    if (layout_ == Layout::kCompressed) {
      const Index percent_zeros = random.Pick({0, 50, 90, 90, 100});
      for (double& value : kernel.values) value = random.Below(100) < percent_zeros ? 0 : value;
    }
    return kernel;
  }

  // An operand as the product sees it.
  Values Seen(const Values& values) const { return Rounded(values, compute_); }

  void WithLayer(const Backend& backend, Team& team, Memory& memory, bool packed, const Epilogue& steps,
                 FunctionRef<void(const Dense&)> body) const {
    const auto with = [&](const Operand& kernel) {
      body({rows_, inputs_, outputs_, compute_, memory.Input(x_), kernel, steps});
    };
    if (layout_ == Layout::kTransposed) return with(TransposedKernel(memory, kernel_, inputs_, outputs_));
    if (layout_ != Layout::kCompressed) return with(memory.Kernel(kernel_, inputs_, outputs_, 1, packed));
    const Compressed parts(kernel_, inputs_, outputs_);
    with(CompressedKernel(backend, team, inputs_, outputs_, memory.Input(parts.masks).as<uint16_t>(),
                          memory.Input(parts.values).as<uint16_t>(), parts.values.size())
             .operand());
  }

  const Index rows_, inputs_, outputs_;
  const Type compute_;
  const Layout layout_;
  const Array x_, kernel_, dy_;
  const EpilogueCase epilogue_;
};

// Many rows, with few inputs or few outputs.
std::array<Index, 3> NarrowSizes(Random& random, double work) {
  const Index few = 1 + random.Below(kNarrow), other = random.Pick({1, 2, 3, 4, 5, 17, 31, 32, 33});
  const Index rows = std::min<Index>(random.Pick({63, 64, 65, 1030, 4099, 9001}), work / 32 / other);
  return random.Coin() ? std::array{rows, few, other} : std::array{rows, other, few};
}

void CheckMembers(const Scope& scope, Random& random) {
  std::array<Index, 3> sizes;
  do sizes = random.Sizes<3>(1 << 14);
  while (!IsTiny(sizes[0], sizes[1], sizes[2]));
  const Index rows = sizes[0], inputs = sizes[1], outputs = sizes[2], size = rows * outputs;
  const Type compute = random.FloatType(), y_type = random.FloatType();
  const Activation activation = random.AnyActivation();
  const bool transposed = random.Coin(), transposes = random.Coin(), keeps = activation != Activation::kNone;
  Members members{random.Pick({1, 2, 4, 5, 9}), random.Coin(), random.Coin(), random.Coin(), false, random.Coin()};
  members.share_kept = members.share_x && members.share_kernel && members.share_bias;
  const auto draw = [&](bool shared, Index count, Type type, double reach = 1) {
    return random.Floats(shared ? count : members.count * count, type, reach);
  };
  const Array x = draw(members.share_x, rows * inputs, random.FloatType());
  const Array kernel = draw(members.share_kernel, inputs * outputs, random.FloatType(), 3 / std::sqrt(inputs + 1));
  const Array dy = draw(members.share_dy, size, random.FloatType());
  const std::optional<Array> bias = random.Maybe(draw(members.share_bias, outputs, Type::kF32));

  Values y, kept, dx, dkernel, dbias(members.count * outputs);
  for (Index member = 0; member < members.count; ++member) {
    const auto own = [&](const Array& array, Index count) {
      const auto first = array.values.begin() + member * count % array.size();
      return Values(first, first + count);
    };
    const auto append = [](Values& to, const Values& more) { to.insert(to.end(), more.begin(), more.end()); };
    const Values left = Rounded(own(x, rows * inputs), compute),
                 right = Rounded(own(kernel, inputs * outputs), compute);
    const Values sums = MatrixProduct(left, right, rows, inputs, outputs);
    const Values own_bias = bias ? own(*bias, outputs) : Values(outputs);
    Values dz = own(dy, size);
    for (Index i = 0; i < size; ++i) {
      const double z = sums[i] + own_bias[i % outputs];
      const auto [value, slope] = Activated(activation, z);
      y.push_back(value), kept.push_back(KeepsInput(activation) ? z : value);
      dbias[member * outputs + i % outputs] += dz[i] *= slope;
    }
    append(dx, MatrixProduct(Rounded(dz, compute), right, rows, outputs, inputs, Transpose::kRight));
    append(dkernel, MatrixProduct(left, Rounded(dz, compute), inputs, rows, outputs, Transpose::kLeft));
  }
  if (transposes) dkernel = Transposed(dkernel, inputs, outputs);
  const Array saved{Type::kF32,
                    Rounded(Values(kept.begin(), members.share_kept ? kept.begin() + size : kept.end()), Type::kF32)};

  const bool exact_dz = activation == Activation::kNone || activation == Activation::kRelu;
  const double tolerance = compute == Type::kF32 || exact_dz ? kTolerance : kRoundedTolerance;
  const bool wants_dx = !random.OneIn(4), wants_dkernel = !random.OneIn(4), wants_dbias = !random.OneIn(4);
  ForEachRun(scope, [&](const Backend& backend, Team&, Memory& memory) {
    const Operand weights = transposed ? TransposedKernel(memory, kernel, inputs, outputs)
                                       : memory.Kernel(kernel, inputs, outputs, 1, false);
    Dense dense{rows,
                inputs,
                outputs,
                compute,
                memory.Input(x),
                weights,
                {.bias = memory.Input(bias).as<float>(),
                 .activation = activation,
                 .kept = {memory.OutputIf(keeps, y.size()), outputs}}};
    const Pointer result = memory.Output(y.size(), y_type);
    MembersForward(backend, dense, members, result);
    ExpectClose("y", result, y, kTolerance);
    ExpectClose("kept", dense.epilogue.kept.origin, kept, kTolerance);

    if (keeps) dense.epilogue.kept.origin = memory.Input(saved);
    if (!wants_dx) dense.kernel = {};  // As the handler leaves them.
    if (!wants_dkernel) dense.x = {};
    const DenseGradients gradients{memory.Input(dy),
                                   memory.OutputIf(wants_dx, dx.size(), x.type),
                                   memory.OutputIf(wants_dkernel, dkernel.size(), kernel.type),
                                   {.dbias = memory.OutputIf(wants_dbias, dbias.size())},
                                   transposes};
    MembersBackward(backend, dense, members, gradients);
    ExpectClose("dx", gradients.dx, dx, tolerance);
    ExpectClose("dkernel", gradients.dkernel, dkernel, tolerance);
    ExpectClose("dbias", gradients.epilogue.dbias, dbias, kTolerance);
  });
}

void CheckMaskThatMarksTooMuch(const Scope& scope) {
  const Compressed parts(Random(0).Floats(100 * 20, Type::kBf16, 1, 2), 100, 20);
  const Array too_few{Type::kBf16, Values(parts.values.size() - 1)};
  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    try {
      CompressedKernel(backend, team, 100, 20, memory.Input(parts.masks).as<uint16_t>(),
                       memory.Input(too_few).as<uint16_t>(), too_few.size());
    } catch (const std::invalid_argument&) {
      return;
    }
    Fail("a mask that disagrees with its values was accepted");
  });
}

}  // namespace

void TestDense(const Scope& scope) {
  const auto check = [&](Random& random, std::array<Index, 3> sizes) {
    const DenseCase dense(random, sizes);
    dense.CheckForward(scope, random);
    dense.CheckBackward(scope, random);
  };
  ForEachCase(scope, [&](Random& random) {
    check(random, random.Sizes<3>(scope.work));
    if (random.OneIn(3)) check(random, NarrowSizes(random, scope.work));
    CheckMembers(scope, random);
  });
  CheckMaskThatMarksTooMuch(scope);
}

}  // namespace jax_xsmm
