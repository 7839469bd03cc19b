#include "layers/brgemm/brgemm.h"

#include <algorithm>
#include <cmath>

#include "harness.h"

namespace jax_xsmm {
namespace {

constexpr double kTolerance = 2e-5;

// Either an activation or a binary step, whose operand has one row or column where a stride is 0.
struct Step {
  std::optional<Activation> activation;
  BinaryOp op;
  Array operand;
  Index row_stride, column_stride;
  float factor;

  static Step Times(double value) {
    return {{}, BinaryOp::kMultiply, {Type::kF32, {Rounded(value, Type::kF32)}}, 0, 0, 1};
  }

  static Step Any(Random& random, Index rows, Index columns) {
    if (random.OneIn(3)) return {random.AnyActivation(), {}, {}, 0, 0, 0};
    const Index height = random.Pick<Index>({1, rows}), width = random.Pick<Index>({1, columns});
    return {{},         BinaryOp(random.Below(4)), random.Floats(height * width), height == 1 ? 0 : width,
            width != 1, random.Pick({1.f, -0.5f})};
  }

  double Apply(double value, Index row, Index column) const {
    if (activation) return Activated(*activation, value).value;
    const double other = factor * operand[row * row_stride + column * column_stride];
    if (op == BinaryOp::kAdd) return value + other;
    if (op == BinaryOp::kMultiply) return value * other;
    return op == BinaryOp::kMax ? std::max(value, other) : std::min(value, other);
  }

  EpilogueStep In(Memory& memory) const {
    if (activation) return Epilogue{.activation = *activation};
    return BinaryStep{op, {memory.Input(operand), row_stride}, column_stride, factor};
  }
};

// Zero points: none, one, or one for each index.
struct Points {
  std::optional<Array> array;

  static Points Any(Random& random, Index count, Index reach) {
    const Index size = random.Coin() ? 1 : std::max<Index>(count, 1);
    return {random.Maybe(random.Integers(size, Type::kS32, -reach, reach))};
  }

  Index stride() const { return array && array->size() > 1; }
  double operator[](Index index) const { return array ? (*array)[index * stride()] : 0; }
  ZeroPoints In(Memory& memory) const { return {memory.Input(array).as<int32_t>(), stride()}; }
};

struct BrgemmCase {
  Index batch, rows, depth, columns;
  Array a = {}, b = {};
  Type out_type = Type::kF32;
  std::vector<Step> steps = {};
  Points a_points = {}, b_point = {}, out_points = {};
  double tolerance = kTolerance;

  void DrawFloats(Random& random) {
    const Type type = random.FloatType();
    a = random.Floats(batch * rows * depth, type);
    b = random.Floats(batch * depth * columns, random.OneIn(4) ? random.FloatType() : type,
                      3 / std::sqrt(batch * depth + 1));
    DrawEpilogue(random);
  }

  void DrawBytes(Random& random, Type a_type, Type b_type) {
    a = random.Bytes(batch * rows * depth, a_type);
    b = random.Bytes(batch * depth * columns, b_type);
    const Index reach = random.OneIn(4) ? 8000 : 128;  // Far zero points make sums that outgrow int32.
    a_points = Points::Any(random, depth, reach);
    b_point = Points::Any(random, 1, reach);
    if (random.OneIn(3)) {
      double largest = 1;
      for (const double sum : Sums()) largest = std::max(largest, std::abs(sum));
      steps.push_back(Step::Times(3 / largest));
      return DrawEpilogue(random);
    }
    out_type = Type::kS32, tolerance = 0;
    out_points = Points::Any(random, columns, random.Pick({100, INT32_MAX}));
  }

  void DrawEpilogue(Random& random) {
    for (Index count = random.Below(4); count > 0; --count) steps.push_back(Step::Any(random, rows, columns));
    out_type = random.Pick({Type::kF32, Type::kF32, Type::kBf16, Type::kS8, Type::kU8, Type::kS32});
    if (out_type != Type::kF32 && out_type != Type::kBf16) steps.push_back(Step::Times(200));  // Bytes saturate.
  }

  // Doubles hold the integer sums exactly.
  Values Sums() const {
    Values sums(rows * columns);
    for (Index entry = 0; entry < batch; ++entry) {
      for (Index row = 0; row < rows; ++row) {
        for (Index k = 0; k < depth; ++k) {
          const double left = a[(entry * rows + row) * depth + k] - a_points[k], point = b_point[0];
          for (Index column = 0; column < columns; ++column) {
            sums[row * columns + column] += left * (b[(entry * depth + k) * columns + column] - point);
          }
        }
      }
    }
    return sums;
  }

  void Check(const Scope& scope) const {
    Values expected = Sums();
    for (Index i = 0; i < rows * columns; ++i) {
      for (const Step& step : steps) expected[i] = step.Apply(expected[i], i / columns, i % columns);
      expected[i] += out_points[i % columns];
    }
    ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
      Brgemm brgemm{
          batch, rows, columns, depth, memory.Input(a), memory.Input(b), memory.Output(rows * columns, out_type)};
      for (const Step& step : steps) brgemm.steps.push_back(step.In(memory));
      brgemm.a_zero_points = a_points.In(memory);
      brgemm.b_zero_point = b_point.In(memory);
      brgemm.out_zero_points = out_points.In(memory);
      RunBrgemm(backend, team, brgemm);
      ExpectClose("out", brgemm.out, expected, tolerance);
    });
  }
};

BrgemmCase AnyShape(Random& random, double work) {
  const Index batch = random.Pick({1, 1, 1, 2, 2, 3, 3, 5, 8, 19, 70, 0});
  const auto [rows, depth, columns] = random.Sizes<3>(work / (batch + 1));
  return {batch, rows, depth, columns};
}

}  // namespace

void TestBrgemm(const Scope& scope) {
  int pairing = 0;
  ForEachCase(scope, [&](Random& random) {
    BrgemmCase floats = AnyShape(random, scope.work), bytes = AnyShape(random, scope.work);
    floats.DrawFloats(random);
    floats.Check(scope);
    bytes.DrawBytes(random, pairing & 1 ? Type::kS8 : Type::kU8, pairing & 2 ? Type::kS8 : Type::kU8);
    bytes.Check(scope);
    ++pairing;
  });
}

}  // namespace jax_xsmm
