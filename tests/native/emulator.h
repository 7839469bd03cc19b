// Carries out the AMX instructions and vdpbf16ps on a CPU that lacks them, from a handler of SIGILL, so that the
// shipped machine code can be tested there. Where the CPU has them they simply run. For x86-64 Linux.
#pragma once

#include <signal.h>

#include <cstdint>

namespace jax_xsmm {

// The operand of ldtilecfg.
struct alignas(64) TileConfiguration {
  uint8_t palette = 0, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

struct Traps {
  int64_t tiles, vectors;
};

// Emulates for as long as it lives. An instruction that the hardware would refuse kills the process with the signal
// that Linux would send: SIGSEGV for an invalid configuration, and SIGILL for tiles that do not suit their use.
class Emulator {
 public:
  // `tamper` changes each configuration as it is loaded, to plant a fault.
  explicit Emulator(void (*tamper)(TileConfiguration&) = nullptr);
  ~Emulator();
  Emulator(const Emulator&) = delete;
  Emulator& operator=(const Emulator&) = delete;

  Traps traps() const;
  // Whether this thread holds no configuration.
  bool tiles_are_released() const;

 private:
  struct sigaction previous_;
};

}  // namespace jax_xsmm
