// The AMX kernels on their own, which any x86 CPU can run under the emulator.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>

#include "emulator.h"
#include "harness.h"

namespace jax_xsmm {
namespace {

struct Kernel {
  DotKind kind;
  Type a, b, sums;
};

constexpr Kernel kKernels[] = {{DotKind::kBf16, Type::kBf16, Type::kBf16, Type::kF32},
                               {DotKind::kUnsignedBytes, Type::kU8, Type::kS8, Type::kS32},
                               {DotKind::kSignedBytes, Type::kS8, Type::kU8, Type::kS32}};

struct Shape {
  Index rows, columns, words, batch;
};

// Rows of a and of c have gaps between them, which hold NaN in a and must stay as they are in c.
void CheckDot(const Kernel& kernel, Shape shape, Start start, Edge edge, Random& random) {
  const auto [rows, columns, words, batch] = shape;
  const bool floats = kernel.sums == Type::kF32;
  const auto draw = [&](Index count, Type type) {
    return floats ? random.Floats(count, type) : random.Bytes(count, type);
  };
  const Index bytes = SizeOf(kernel.a), per_word = kWordBytes / bytes, depth = words * per_word;
  const Index a_row = depth + per_word * random.Below(3), c_row = columns + random.Below(3);
  const Index b_panel = depth * kPanel, b_batch = CeilDiv(columns, kPanel) * b_panel;
  Array a = draw((batch * rows - 1) * a_row + depth, kernel.a);
  for (Index i = 0; i < a.size() && floats; ++i) a.values[i] = i % a_row < depth ? a[i] : NAN;
  const Array b = draw(batch * b_batch, kernel.b), c = draw((rows - 1) * c_row + columns, kernel.sums);

  Values expected = c.values;
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) {
      double& sum = expected[row * c_row + column];
      if (start == Start::kZero) sum = 0;
      for (Index entry = 0; entry < batch; ++entry) {
        for (Index k = 0; k < depth; ++k) {
          const Index in_panel = (k / per_word * kPanel + column % kPanel) * per_word + k % per_word;
          sum += a[(entry * rows + row) * a_row + k] * b[entry * b_batch + column / kPanel * b_panel + in_panel];
        }
      }
    }
  }

  Memory memory(edge, 0);
  const Pointer sums = memory.Writable(c);
  const DotKernel& tiles = *BackendNamed("amx").Find(kernel.kind);
  tiles.run({.rows = rows,
             .columns = columns,
             .words = words,
             .batch = batch,
             .a = memory.Input(a).as<char>(),
             .a_row = a_row * bytes,
             .a_batch = rows * a_row * bytes,
             .b = memory.Input(b).as<char>(),
             .b_word = kPanelRowBytes,
             .b_panel = b_panel * bytes,
             .b_batch = b_batch * bytes,
             .c = sums.as<char>(),
             .c_row = c_row * kWordBytes,
             .start = start,
             .ahead = {}});
  ExpectClose("c", sums, expected, floats ? 2e-6 : 0);
  memory.CheckSentinels();
}

void CheckKernels(const Scope& scope) {
  const Emulator emulator;
  ForEachCase(scope, [&](Random& random) {
    const auto size = [&] { return random.Pick({1, 3, 15, 16, 17, 31, 32, 33, 48, 53, 64, 70}); };
    const Shape shape{size(), size(), size(), random.Pick({1, 1, 2, 3})};
    for (const Kernel& kernel : kKernels) {
      for (const Start start : {Start::kZero, Start::kResume, Start::kAdd}) {
        CheckDot(kernel, shape, start, random.Pick({Edge::kFront, Edge::kBack}), random);
        Expect(emulator.tiles_are_released(), "a kernel kept the tiles");
      }
    }
  });
  Expect(Includes(CpuFeatures(), kAmx) || emulator.traps().tiles > 0, "no tile instruction ran");
}

constexpr int kPasses = 0, kWrongAnswer = -1;

// How `body` ends in a process of its own: one of the above, or a signal.
int Outcome(FunctionRef<void()> body) {
  const pid_t child = fork();
  Expect(child >= 0, "fork failed");
  if (child == 0) {
    prctl(PR_SET_DUMPABLE, 0);
    close(STDERR_FILENO);
    signal(SIGSEGV, SIG_DFL);  // In place of a sanitizer's handler.
    try {
      body();
    } catch (const std::exception&) {
      _exit(1);
    }
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) == 0 ? kPasses : kWrongAnswer;
}

struct Mistake {
  const char* name;
  void (*make)(TileConfiguration&);
  int outcome;
};

// Tiles 0, 4 and 6 meet in a product, here as in the kernels.
constexpr Mistake kMistakes[] = {
    {"no mistake", [](TileConfiguration&) {}, kPasses},
    {"no palette", [](TileConfiguration& it) { it.palette = 0; }, SIGILL},
    {"an unknown palette", [](TileConfiguration& it) { it.palette = 9; }, SIGSEGV},
    {"a reserved byte", [](TileConfiguration& it) { it.reserved[5] = 1; }, SIGSEGV},
    {"too many rows", [](TileConfiguration& it) { it.rows[6] = 17; }, SIGSEGV},
    {"too many bytes", [](TileConfiguration& it) { it.row_bytes[4] = 68; }, SIGSEGV},
    {"rows without bytes", [](TileConfiguration& it) { it.row_bytes[4] = 0; }, SIGSEGV},
    {"a ninth tile", [](TileConfiguration& it) { it.rows[8] = 1, it.row_bytes[8] = 4; }, SIGSEGV},
    {"an unconfigured tile", [](TileConfiguration& it) { it.rows[6] = it.row_bytes[6] = 0; }, SIGILL},
    {"rows that disagree", [](TileConfiguration& it) { --it.rows[4]; }, SIGILL},
    {"columns that disagree", [](TileConfiguration& it) { it.row_bytes[6] -= 4; }, SIGILL},
    {"depths that disagree", [](TileConfiguration& it) { --it.rows[6]; }, SIGILL},
};

// On a CPU with AMX, this shows that the faults which the emulator enforces are the hardware's.
void MultiplyWith(const Mistake& mistake) {
  const Emulator emulator;
  TileConfiguration configuration{.palette = 1};
  for (const int tile : {0, 4, 6}) configuration.rows[tile] = 16, configuration.row_bytes[tile] = 64;
  mistake.make(configuration);
  asm volatile("ldtilecfg %0; tdpbf16ps %%tmm6, %%tmm4, %%tmm0; tilerelease" ::"m"(configuration));
}

void RunKernelWith(const Mistake& mistake) {
  const Emulator emulator(mistake.make);
  Random random(0);
  CheckDot(kKernels[0], {16, 16, 16, 1}, Start::kZero, Edge::kBack, random);
}

void ExpectOutcome(void (*run)(const Mistake&), const Mistake& mistake) {
  const int outcome = Outcome([&] { run(mistake); });
  if (outcome == mistake.outcome) return;
  Fail(std::string(mistake.name) + " ended in " + std::to_string(outcome) + ", not " + std::to_string(mistake.outcome));
}

}  // namespace

void TestTiles(const Scope& scope) {
  CheckKernels(scope);
  for (const Mistake& mistake : kMistakes) ExpectOutcome(MultiplyWith, mistake);
  if (Includes(CpuFeatures(), kAmx)) return;  // Only the emulator can change what the kernels load.
  for (const Mistake& mistake : kMistakes) ExpectOutcome(RunKernelWith, mistake);
  ExpectOutcome(RunKernelWith, {"a valid but shallow product",
                                [](TileConfiguration& it) { --it.rows[6], it.row_bytes[4] -= 4; }, kWrongAnswer});
}

}  // namespace jax_xsmm
