#include "layers/dense/dense.h"

#include <algorithm>
#include <cmath>

#include "gemm/compressed_kernel.h"
#include "harness.h"

namespace jax_xsmm {
namespace {

constexpr double kTolerance = 2e-5;
constexpr double kRoundedTolerance = 1e-2;  // A computed value that is near a tie may round to either bfloat16.

enum class Layout { kPlain, kPacked, kCompressed };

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
        layout_(random.Pick({Layout::kPlain, Layout::kPlain, Layout::kPacked, Layout::kCompressed})),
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
    ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
      const DenseGradients gradients{memory.Input(dy), memory.OutputIf(wants_dx, x_.size(), x_.type),
                                     memory.OutputIf(wants_dkernel, kernel_.size(), kernel_.type),
                                     memory.OutputIf(wants_dbias, outputs_)};
      WithLayer(backend, team, memory, false, activation_ == Activation::kNone ? Pointer{} : memory.Input(kept),
                [&](const Dense& dense) { DenseBackward(backend, team, dense, gradients); });
      ExpectClose("dx", gradients.dx, dx, tolerance);
      ExpectClose("dkernel", gradients.dkernel, dkernel, tolerance);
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
  ForEachCase(scope, [&](Random& random) {
    const DenseCase dense(random, random.Sizes<3>(scope.work));
    dense.CheckForward(scope, random);
    dense.CheckBackward(scope, random);
  });
  CheckMaskThatMarksTooMuch(scope);
}

}  // namespace jax_xsmm
