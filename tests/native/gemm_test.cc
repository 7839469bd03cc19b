// What the GEMM core offers beyond the layers' present use of it.
#include "gemm/gemm.h"

#include <algorithm>
#include <cmath>

#include "gemm/epilogue.h"
#include "harness.h"

namespace jax_xsmm {
namespace {

constexpr double kTolerance = 2e-5;

// A left operand that runs along its rows, with few columns, an epilogue and an output with a wider stride.
void CheckThinProduct(const Scope& scope, Random& random) {
  const Index columns = 1 + random.Below(12), rows = columns + 1 + random.Below(70);
  const Index depth = 8 * columns + random.Below(30), stride = columns + random.Below(3);
  const Start start = random.Pick({Start::kZero, Start::kAdd});
  const Array a = random.Floats(depth * rows), b = random.Floats(depth * columns, Type::kF32, 0.1);
  const Array before = random.Floats(rows * stride);
  const Values sums = MatrixProduct(a.values, b.values, rows, depth, columns, Transpose::kLeft);
  Values expected = before.values;
  for (Index i = 0; i < rows * columns; ++i) {
    double& own = expected[i / columns * stride + i % columns];
    own = std::tanh(sums[i] + (start == Start::kAdd ? own : 0));
  }
  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    const Pointer out = memory.Writable(before);
    const EpilogueStep steps[] = {Epilogue{.activation = kTanh}};
    const auto epilogue = [&](SumBlock& block) { ApplyEpilogue(backend, steps, block); };
    Multiply(backend, team,
             {rows,
              columns,
              depth,
              1,
              Type::kF32,
              Operand::ByColumns({memory.Input(a), rows}),
              Operand::ByColumns({memory.Input(b), columns}),
              {out, stride},
              start,
              epilogue});
    ExpectClose("out", out, expected, kTolerance);
  });
}

// About a whole number of vectors of rows, by a large right operand that runs along the depth.
void CheckFewRows(const Scope& scope, Random& random) {
  const Index rows = random.Pick({12, 16, 16, 29, 32}), least = 8 * RoundUp(rows, kPanel);
  const Index depth = least + random.Below(4), columns = least + random.Pick({0, 1, 3, 33, 65});
  const Index stride = columns + random.Below(2);
  const Type compute = random.FloatType();
  const Start start = random.Pick({Start::kZero, Start::kResume, Start::kAdd});
  const Array a = random.Floats(rows * depth, compute), b = random.Floats(columns * depth, compute, 0.1);
  const Array bias = random.Floats(columns);
  const Array before = random.Floats(rows * stride, start == Start::kZero ? random.FloatType() : Type::kF32);
  const Values sums = MatrixProduct(a.values, b.values, rows, depth, columns, Transpose::kRight);
  Values expected = before.values;
  for (Index i = 0; i < rows * columns; ++i) {
    double& own = expected[i / columns * stride + i % columns];
    own = std::tanh(sums[i] + (start == Start::kZero ? 0 : own) + bias[i % columns]);
  }
  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    const Pointer out = memory.Writable(before);
    const Epilogue steps{.bias = memory.Input(bias).as<float>(), .activation = kTanh};
    Multiply(backend, team,
             {.rows = rows,
              .columns = columns,
              .depth = depth,
              .compute = compute,
              .a = Operand::ByRows({memory.Input(a), depth}),
              .b = Operand::ByRows({memory.Input(b), depth}),
              .out = {out, stride},
              .start = start,
              .steps = &steps});
    ExpectClose("out", out, expected, kTolerance);
  });
}

// Every vector width must pack bytes, for the day that it gets an instruction that multiplies them.
void CheckPackedBytes(const Scope& scope, Random& random) {
  const auto sizes = random.Sizes<2>(1e4);
  const Index outer = sizes[0], depth = sizes[1];  // Clang 14 cannot capture a structured binding.
  const bool along = random.Coin(), to_panels = random.Coin(), flips = random.Coin();
  const Array from = random.Bytes(outer * depth, Type::kU8);
  const Index words = CeilDiv(depth, 4), stride = to_panels ? words * kPanelRowBytes : (words + kPanel) * kWordBytes;
  ForEachRun(scope, [&](const Backend& backend, Team&, Memory& memory) {
    const Pointer to = memory.Output((to_panels ? CeilDiv(outer, kPanel) : outer) * stride, Type::kU8);
    backend.pack({memory.Input(from), outer, depth, along ? depth : 1, along ? 1 : outer,
                  flips ? Format::kFlippedBytes : Format::kBytes, to_panels, to.as<char>(), stride});
    for (Index i = 0; i < outer * depth; ++i) {
      const Index o = along ? i / depth : i % outer, k = along ? i % depth : i / outer;
      const Index in_panel = o / kPanel * stride + k / 4 * kPanelRowBytes + o % kPanel * kWordBytes + k % 4;
      Expect(Read(to, to_panels ? in_panel : o * stride + k) == (int(from[i]) ^ flips * 0x80), "a byte is misplaced");
    }
  });
}

// What one block of a product fetches is what the next one reads, from one entry of the batch to the next too.
void CheckPrefetch(const Scope& scope) {
  static std::vector<Dot> dots;
  Backend backend = *scope.backends.back();
  DotKernel spy = *backend.Find(DotKind::kF32);
  spy.run = [](const Dot& dot) { dots.push_back(dot); };
  backend.Add(spy);
  const Index depth = 2048, columns = 1024, batch = 3;
  std::vector<float> a(batch * depth), b(batch * depth * columns), out(columns);
  Operand panels = Operand::Panels({b.data()}, depth * kPanel);
  panels.batch_stride = depth * columns;
  Team alone;
  dots.clear();
  Multiply(backend, alone, {1, columns, depth, batch, Type::kF32, {{a.data()}, 0, 1, depth}, panels, {{out.data()}}});
  Expect(Index(dots.size()) > batch, "the product was not cut into blocks");
  for (size_t i = 1; i < dots.size(); ++i) Expect(dots[i - 1].ahead.first == dots[i].b, "the wrong block is fetched");

  // A plain matrix is fetched where it lies: all but its first block, and no line twice.
  const Index rows = 100, line = kLineBytes / sizeof(float);
  a.resize(rows * depth), out.resize(rows * columns);
  for (const Operand& plain : {Operand::ByColumns({{b.data()}, columns}), Operand::ByRows({{b.data()}, depth})}) {
    dots.clear();
    Multiply(backend, alone,
             {rows, columns, depth, 1, Type::kF32, {{a.data()}, depth, 1}, plain, {{out.data()}, columns}});
    std::vector<int> fetches(depth * columns / line);
    for (Dot& dot : dots) {
      for (Ahead piece; (piece = dot.ahead.Take(2 * dot.ahead.lines)).runs;) {
        const Index first = (piece.first - plain.data.as<char>()) / kLineBytes;
        for (Index i = 0; i < piece.runs * piece.lines; ++i) {
          ++fetches.at(first + i / piece.lines * piece.stride / kLineBytes + i % piece.lines);
        }
      }
    }
    Expect(std::ranges::max(fetches) == 1, "a line is fetched twice");
    Expect(std::ranges::count(fetches, 0) == dots[0].words * dots[0].columns / line, "a block is not fetched");
  }
}

}  // namespace

void TestGemm(const Scope& scope) {
  ForEachCase(scope, [&](Random& random) {
    CheckThinProduct(scope, random);
    CheckPackedBytes(scope, random);
    if (scope.work >= 1e6 && random.OneIn(3)) CheckFewRows(scope, random);
  });
  CheckPrefetch(scope);
}

}  // namespace jax_xsmm
