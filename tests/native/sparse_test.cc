#include <cmath>
#include <cstring>

#include "gemm/gemm.h"
#include "harness.h"

namespace jax_xsmm {
namespace {

void Check(const Scope& scope, Random& random) {
  const Index rows = random.Pick({32, 41, 100}), columns = random.Pick({128, 139, 197}),
              depth = random.Pick({64, 77, 200});
  Array a = random.Floats(rows * depth), b = random.Floats(depth * columns);
  for (double& value : a.values) value *= random.OneIn(5);
  const Array before = random.Floats(rows * columns);
  const Start start = Start(random.Below(3));
  Values expected = MatrixProduct(a.values, b.values, rows, depth, columns);
  for (Index i = 0; i < before.size() && start != Start::kZero; ++i) expected[i] += before[i];

  // A zero in a must not hide these from their columns, and nor may the NaN in its own last row be taken for one.
  Array junk_a = a, junk_b = b, dense_a = a;
  junk_a.values.back() = junk_b.values[(depth - 1) * columns + 3] = NAN, junk_b.values[70] = INFINITY;
  // With terms that are too small to count in the place of the zeros, the tile runs instead.
  for (double& value : dense_a.values) value = value ? value : 0x1p-100;

  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    const auto multiply = [&](const Array& left, const Array& right) {
      const Pointer out = memory.Writable(before);
      Multiply(backend, team,
               {.rows = rows,
                .columns = columns,
                .depth = depth,
                .compute = Type::kF32,
                .a = Operand::ByRows({memory.Input(left), depth}),
                .b = Operand::ByColumns({memory.Input(right), columns}),
                .out = {out, columns},
                .start = start});
      return out;
    };
    const Pointer sparse = multiply(a, b), spoilt = multiply(junk_a, junk_b);
    ExpectClose("sums", sparse, expected, 1e-5);
    Expect(!std::memcmp(sparse.data, multiply(dense_a, b).data, rows * columns * sizeof(float)),
           "the tile's bits differ");
    for (Index i = 0; i < rows * columns; ++i) {
      const bool meets_junk = i % columns == 3 || i % columns == 70 || i / columns == rows - 1;
      Expect(std::isfinite(Read(spoilt, i)) != meets_junk, "NaN or infinity did not reach just the sums that it is in");
    }
  });
}

// Adding a term of 0 turns -0 into 0, and passing over it does not. That shows which kernel took a block.
void CheckChoice(const Scope& scope, Index rows, Index words, bool is_sparse) {
  constexpr Index kColumns = 128;
  const auto filled = [](Index count, double value) { return Array{Type::kF32, Values(count, value)}; };
  for (const Backend* backend : scope.backends) {
    Memory memory(Edge::kBack, scope.gap);
    const Pointer c = memory.Writable(filled(rows * kColumns, -0.0));
    backend->Find(DotKind::kF32)
        ->run({rows,
               kColumns,
               words,
               1,
               memory.Input(filled(rows * words, 0)).as<char>(),
               words * kWordBytes,
               0,
               memory.Input(filled(words * kColumns, 1)).as<char>(),
               kColumns * kWordBytes,
               kPanelRowBytes,
               0,
               c.as<char>(),
               kColumns * kWordBytes,
               Start::kResume,
               {}});
    Expect(std::signbit(Read(c, rows * kColumns - 1)) == is_sparse, "the wrong kernel took a block of zeros");
  }
}

}  // namespace

void TestSparse(const Scope& scope) {
  CheckChoice(scope, 32, 64, true), CheckChoice(scope, 128, 1024, true);
  CheckChoice(scope, 129, 64, false), CheckChoice(scope, 32, 1025, false);
  Scope few = scope;
  few.cases = scope.cases / 15;
  ForEachCase(few, [&](Random& random) { Check(few, random); });
}

}  // namespace jax_xsmm
