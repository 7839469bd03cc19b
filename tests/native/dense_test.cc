#include "layers/dense/dense.h"

#include <algorithm>
#include <cmath>

#include "gemm/compressed_kernel.h"
#include "harness.h"
#include "layers/dense/members.h"

namespace jax_xsmm {
namespace {

constexpr double kTolerance = 2e-5;
constexpr double kRoundedTolerance = 1e-2;  // A computed value that is near a tie may round to either bfloat16.

enum class Layout { kPlain, kTransposed, kPacked, kCompressed };

// Each [rows, columns] matrix of a stack as [columns, rows].
Values Transposed(const Values& stack, Index rows, Index columns) {
  Values result(stack.size());
  for (Index i = 0, size = rows * columns; i < Index(stack.size()); ++i) {
    result[i / size * size + i % columns * rows + i % size / columns] = stack[i];
  }
  return result;
}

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
        activation_(random.AnyActivation()),
        layout_(
            random.Pick({Layout::kPlain, Layout::kPlain, Layout::kTransposed, Layout::kPacked, Layout::kCompressed})),
        x_(random.Floats(rows_ * inputs_, random.FloatType())),
        kernel_(random.Floats(inputs_ * outputs_, KernelType(random), 3 / std::sqrt(inputs_ + 1))),
        bias_(random.Maybe(random.Floats(outputs_))) {
    if (layout_ == Layout::kCompressed) {
      const Index percent_zeros = random.Pick({0, 50, 90, 90, 100});
      for (double& value : kernel_.values) value = random.Below(100) < percent_zeros ? 0 : value;
    }
    const bool keeps_z = activation_ == kGelu || activation_ == kSilu;
    const Values sums = MatrixProduct(Seen(x_.values), Seen(kernel_.values), rows_, inputs_, outputs_);
    for (size_t i = 0; i < sums.size(); ++i) {
      const double z = sums[i] + (bias_ ? (*bias_)[i % outputs_] : 0);
      const auto [value, slope] = Activated(activation_, z);
      y_.push_back(value), slopes_.push_back(slope), kept_.push_back(keeps_z ? z : value);
    }
  }

  void CheckForward(const Scope& scope, Random& random) const {
    const Type type = random.FloatType();
    const bool keeps = random.Coin() && activation_ != Activation::kNone;
    ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
      const Pointer y = memory.Output(y_.size(), type), kept = memory.OutputIf(keeps, y_.size());
      WithLayer(backend, team, memory, layout_ == Layout::kPacked, kept,
                [&](const Dense& dense) { DenseForward(backend, team, dense, memory.Input(bias_).as<float>(), y); });
      ExpectClose("y", y, y_, kTolerance);
      ExpectClose("kept", kept, kept_, kTolerance);
    });
  }

  void CheckBackward(const Scope& scope, Random& random) const {
    const Array dy = random.Floats(y_.size(), random.FloatType()), kept{Type::kF32, Rounded(kept_, Type::kF32)};
    Values dz(dy.size()), dbias(outputs_);
    for (Index i = 0; i < dy.size(); ++i) dbias[i % outputs_] += dz[i] = dy[i] * slopes_[i];
    const Values dx = MatrixProduct(Seen(dz), Seen(kernel_.values), rows_, outputs_, inputs_, Transpose::kRight);
    const Values dkernel = MatrixProduct(Seen(x_.values), Seen(dz), inputs_, rows_, outputs_, Transpose::kLeft);

    const bool exact_dz = activation_ == Activation::kNone || activation_ == Activation::kRelu;
    const double tolerance = compute_ == Type::kF32 || exact_dz ? kTolerance : kRoundedTolerance;
    const bool wants_dx = !random.OneIn(4), wants_dkernel = !random.OneIn(4), wants_dbias = !random.OneIn(4);
    const bool transposes = random.OneIn(3);
    ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
      const DenseGradients gradients{memory.Input(dy), memory.OutputIf(wants_dx, x_.size(), x_.type),
                                     memory.OutputIf(wants_dkernel, kernel_.size(), kernel_.type),
                                     memory.OutputIf(wants_dbias, outputs_), transposes};
      WithLayer(backend, team, memory, false, activation_ == Activation::kNone ? Pointer{} : memory.Input(kept),
                [&](const Dense& dense) { DenseBackward(backend, team, dense, gradients); });
      ExpectClose("dx", gradients.dx, dx, tolerance);
      ExpectClose("dkernel", gradients.dkernel, transposes ? Transposed(dkernel, inputs_, outputs_) : dkernel,
                  tolerance);
      ExpectClose("dbias", gradients.dbias, dbias, kTolerance);
    });
  }

 private:
  Type KernelType(Random& random) const {
    const bool only_bf16 = layout_ == Layout::kCompressed || (layout_ == Layout::kPacked && compute_ == Type::kBf16);
    return only_bf16 ? Type::kBf16 : random.FloatType();
  }

  // An operand as the product sees it.
  Values Seen(const Values& values) const { return Rounded(values, compute_); }

  void WithLayer(const Backend& backend, Team& team, Memory& memory, bool packed, Pointer kept,
                 FunctionRef<void(const Dense&)> body) const {
    const auto with = [&](const Operand& kernel) {
      body({rows_, inputs_, outputs_, compute_, activation_, memory.Input(x_), kernel, kept});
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
  const Activation activation_;
  const Layout layout_;
  Array x_, kernel_;
  const std::optional<Array> bias_;
  Values y_, slopes_, kept_;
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
      y.push_back(value), kept.push_back(activation == kGelu || activation == kSilu ? z : value);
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
    Dense dense{rows, inputs, outputs, compute, activation, memory.Input(x), weights, memory.OutputIf(keeps, y.size())};
    const Pointer result = memory.Output(y.size(), y_type);
    MembersForward(backend, dense, members, memory.Input(bias).as<float>(), result);
    ExpectClose("y", result, y, kTolerance);
    ExpectClose("kept", dense.kept, kept, kTolerance);

    if (keeps) dense.kept = memory.Input(saved);
    if (!wants_dx) dense.kernel = {};  // As the handler leaves them.
    if (!wants_dkernel) dense.x = {};
    const DenseGradients gradients{memory.Input(dy), memory.OutputIf(wants_dx, dx.size(), x.type),
                                   memory.OutputIf(wants_dkernel, dkernel.size(), kernel.type),
                                   memory.OutputIf(wants_dbias, dbias.size()), transposes};
    MembersBackward(backend, dense, members, gradients);
    ExpectClose("dx", gradients.dx, dx, tolerance);
    ExpectClose("dkernel", gradients.dkernel, dkernel, tolerance);
    ExpectClose("dbias", gradients.dbias, dbias, kTolerance);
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
