// The encodings, the arithmetic and the faults follow volume 2 of Intel's Software Developer's Manual.
#include "emulator.h"

#include <cpuid.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>

namespace jax_xsmm {
namespace {

constexpr int kTiles = 8, kRows = 16, kWords = 16, kRowBytes = 64;

std::atomic<int64_t> tile_traps, vector_traps;
void (*tamper_with)(TileConfiguration&);

void Require(bool condition, const char* complaint, int signal_number = SIGILL) {
  if (condition) return;
  for (const char* text : {"emulator: ", complaint, "\n"}) {
    if (write(STDERR_FILENO, text, std::strlen(text)) < 0) break;
  }
  signal(signal_number, SIG_DFL);
  raise(signal_number);
}

template <class T>
T ReadAt(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// The prefix that a VEX or EVEX encoding stands for.
enum Prefix { kNone, k66, kF3, kF2 };

struct Instruction {
  bool evex, broadcast, in_memory;
  int prefix, opcode;
  int reg, vvvv, rm;                    // Register numbers; rm only if the operand is not in memory.
  uint64_t base = 0, scaled_index = 0;  // A tile's rows are `scaled_index` apart.
  int length;

  char* address() const { return reinterpret_cast<char*>(base + scaled_index); }
};

// Decodes the instruction at RIP, which must have a three-byte VEX or an EVEX prefix, and opcode map 0F38.
Instruction Decode(const greg_t* registers) {
  constexpr int kGeneral[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  const uint8_t* const code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  Instruction it{};
  it.evex = code[0] == 0x62;
  Require(it.evex ? (code[1] & 0x0F) == 2 && (code[2] & 0x84) == 4 && (code[3] & 0xE7) == 0x40  // 512 bits, no mask.
                  : code[0] == 0xC4 && (code[1] & 0x1F) == 2 && (code[2] & 0x84) == 0,
          "unknown encoding");
  const auto inverted = [&](int byte, int bit) { return ~code[byte] >> bit & 1; };
  const int r = inverted(1, 7), x = inverted(1, 6), b = inverted(1, 5);
  const uint8_t* next = code + (it.evex ? 4 : 3);
  it.prefix = code[2] & 3;
  it.opcode = *next++;
  const int modrm = *next++, mod = modrm >> 6;
  it.reg = (modrm >> 3 & 7) | r << 3 | (it.evex && inverted(1, 4)) << 4;
  it.vvvv = (~code[2] >> 3 & 15) | (it.evex && inverted(3, 3)) << 4;
  it.rm = (modrm & 7) | b << 3 | (it.evex && x) << 4;
  it.broadcast = it.evex && (code[3] & 0x10);
  it.in_memory = mod != 3;
  if (it.in_memory) {
    const bool has_sib = (modrm & 7) == 4;
    const int sib = has_sib ? *next++ : 0, base = (has_sib ? sib : modrm) & 7, index = (sib >> 3 & 7) | x << 3;
    const bool has_base = mod != 0 || base != 5;
    if (has_sib && index != 4) it.scaled_index = uint64_t(registers[kGeneral[index]]) << (sib >> 6);
    if (has_base) it.base = registers[kGeneral[base | b << 3]];
    // EVEX counts a short displacement in operands.
    if (mod == 1) it.base += int8_t(*next++) * (!it.evex ? 1 : it.broadcast ? 4 : kRowBytes);
    if (mod == 2 || !has_base) it.base += ReadAt<int32_t>(next), next += 4;
    if (!has_base && !has_sib) it.base += reinterpret_cast<uint64_t>(next);
  }
  it.length = next - code;
  return it;
}

// Both products flush denormals, on the way in and on the way out.
float Flushed(float value) { return std::abs(value) < 0x1p-126f ? std::copysign(0.f, value) : value; }

// sum + a * b for one half of two pairs of bfloat16. The product is exact.
float AddProduct(float sum, uint32_t a, uint32_t b, int half) {
  const auto element = [&](uint32_t pair) { return Flushed(std::bit_cast<float>(pair >> 16 * half << 16)); };
  return Flushed(Flushed(sum) + double{element(a)} * element(b));
}

// The tile registers of one thread.
class Tiles {
 public:
  bool configured() const { return configuration_.palette != 0; }

  void Execute(const Instruction& it) {
    const auto is = [&](int opcode, Prefix prefix, bool in_memory) {
      return it.opcode == opcode && it.prefix == prefix && it.in_memory == in_memory;
    };
    if (is(0x49, kNone, true)) return Configure(ReadAt<TileConfiguration>(it.address()));   // ldtilecfg
    if (is(0x49, kNone, false)) return void(*this = {});                                    // tilerelease
    if (is(0x49, kF2, false)) return Zero(it.reg);                                          // tilezero
    if (is(0x4B, kF2, true)) return Move(it, true);                                         // tileloadd
    if (is(0x4B, kF3, true)) return Move(it, false);                                        // tilestored
    if (is(0x5C, kF3, false) || (it.opcode == 0x5E && !it.in_memory)) return Multiply(it);  // tdpbf16ps and tdpb??d
    Require(false, "unknown instruction");
  }

 private:
  void Configure(TileConfiguration given) {
    if (tamper_with) tamper_with(given);
    *this = {};
    if (given.palette == 0) return;
    Require(given.palette == 1, "unknown palette", SIGSEGV);
    Require(std::count(given.reserved, given.reserved + 14, 0) == 14, "a reserved byte is set", SIGSEGV);
    for (int tile = 0; tile < 16; ++tile) {
      const int rows = given.rows[tile], bytes = given.row_bytes[tile];
      Require(tile < kTiles ? rows <= kRows && bytes <= kRowBytes : rows == 0, "a tile is too large", SIGSEGV);
      Require((rows == 0) == (bytes == 0), "a tile has rows or bytes but not both", SIGSEGV);
    }
    configuration_ = given;
  }

  int Rows(int tile) const {
    Require(configured() && tile < kTiles && configuration_.rows[tile] > 0, "a tile is not configured");
    return configuration_.rows[tile];
  }

  int Words(int tile) const {
    Require(configuration_.row_bytes[tile] % 4 == 0, "a tile's rows are not whole words");
    return configuration_.row_bytes[tile] / 4;
  }

  void Zero(int tile) {
    Rows(tile);
    std::memset(data_[tile], 0, sizeof data_[tile]);
    configuration_.start_row = 0;
  }

  void Move(const Instruction& it, bool load) {
    const int rows = Rows(it.reg), bytes = 4 * Words(it.reg);
    Require(configuration_.start_row < rows, "the start row lies beyond the tile");
    for (int row = configuration_.start_row; row < rows; ++row) {
      void *const memory = reinterpret_cast<void*>(it.base + row * it.scaled_index), *const own = data_[it.reg][row];
      std::memcpy(load ? own : memory, load ? memory : own, bytes);
    }
    configuration_.start_row = 0;
  }

  void Multiply(const Instruction& it) {
    const int c = it.reg, a = it.rm, b = it.vvvv;
    Require(c != a && c != b && a != b, "a product names one tile twice");
    Require(Rows(c) == Rows(a) && Rows(b) == Words(a) && Words(c) == Words(b), "the tiles' shapes do not agree");
    for (int row = 0; row < Rows(c); ++row) {
      for (int column = 0; column < Words(c); ++column) {
        uint32_t& sum = data_[c][row][column];
        sum = it.opcode == 0x5C ? AddPairs(sum, data_[a][row], b, column)
                                : AddBytes(sum, data_[a][row], b, column, it.prefix & 2, it.prefix & 1);
      }
    }
    configuration_.start_row = 0;
  }

  // The even and the odd products are summed apart.
  uint32_t AddPairs(uint32_t sum, const uint32_t* row, int b, int column) const {
    float halves[2] = {};
    for (int k = 0; k < configuration_.rows[b]; ++k) {
      for (const int half : {0, 1}) halves[half] = AddProduct(halves[half], row[k], data_[b][k][column], half);
    }
    return std::bit_cast<uint32_t>(Flushed(Flushed(std::bit_cast<float>(sum)) + Flushed(halves[0] + halves[1])));
  }

  uint32_t AddBytes(uint32_t sum, const uint32_t* row, int b, int column, bool signed_a, bool signed_b) const {
    const auto element = [](uint32_t byte, bool is_signed) {
      return is_signed ? int{int8_t(byte)} : int{uint8_t(byte)};
    };
    for (int k = 0; k < configuration_.rows[b]; ++k) {
      for (const int shift : {0, 8, 16, 24}) {
        sum += element(row[k] >> shift, signed_a) * element(data_[b][k][column] >> shift, signed_b);
      }
    }
    return sum;
  }

  TileConfiguration configuration_;
  uint32_t data_[kTiles][kRows][kWords] = {};
};

constinit thread_local Tiles tiles;

// The ZMM registers in a signal frame, where XSAVE has scattered them over four components.
class Vectors {
 public:
  explicit Vectors(void* area) : area_(static_cast<char*>(area)) {
    // A component that was all zeros may not have been written, and is restored only if the header lists it.
    uint64_t& written = *reinterpret_cast<uint64_t*>(area_ + 512);
    for (const Component& component : {kLow, kMiddle, kHigh, kUpperSixteen}) {
      if (!(written >> component.bit & 1)) std::memset(area_ + component.offset, 0, 16 * component.bytes);
      written |= uint64_t{1} << component.bit;
    }
  }

  uint32_t& Word(int zmm, int word) const {
    const Component& component = zmm >= 16 ? kUpperSixteen : word < 4 ? kLow : word < 8 ? kMiddle : kHigh;
    return *reinterpret_cast<uint32_t*>(area_ + component.offset + zmm % 16 * component.bytes +
                                        4 * word % component.bytes);
  }

 private:
  struct Component {
    int bit, bytes, offset;  // `bytes` for each of 16 registers.
  };

  static Component Extended(int bit, int bytes) {
    unsigned size = 0, offset = 0, unused;
    __get_cpuid_count(0xD, bit, &size, &offset, &unused, &unused);
    return {bit, bytes, int(offset)};
  }

  static inline const Component kLow{1, 16, 160}, kMiddle = Extended(2, 16), kHigh = Extended(6, 32),
                                                  kUpperSixteen = Extended(7, 64);
  char* const area_;
};

// vdpbf16ps, which adds the odd product first.
void MultiplyPairs(const Instruction& it, const Vectors& vectors) {
  Require(it.opcode == 0x52 && it.prefix == kF3 && __builtin_cpu_supports("avx512f"), "unknown instruction");
  for (int word = 0; word < kWords; ++word) {
    const uint32_t a = vectors.Word(it.vvvv, word);
    const uint32_t b =
        it.in_memory ? ReadAt<uint32_t>(it.address() + (it.broadcast ? 0 : 4 * word)) : vectors.Word(it.rm, word);
    uint32_t& sum = vectors.Word(it.reg, word);
    sum = std::bit_cast<uint32_t>(AddProduct(AddProduct(std::bit_cast<float>(sum), a, b, 1), a, b, 0));
  }
}

// QEMU enters handlers with a misaligned stack.
[[gnu::force_align_arg_pointer]] void Handle(int, siginfo_t*, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const Instruction it = Decode(machine.gregs);
  it.evex ? MultiplyPairs(it, Vectors(machine.fpregs)) : tiles.Execute(it);
  (it.evex ? vector_traps : tile_traps).fetch_add(1, std::memory_order_relaxed);
  machine.gregs[REG_RIP] += it.length;
}

}  // namespace

Emulator::Emulator(void (*tamper)(TileConfiguration&)) {
  tamper_with = tamper;
  struct sigaction action{};
  action.sa_sigaction = Handle;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  sigaction(SIGILL, &action, &previous_);
}

Emulator::~Emulator() { sigaction(SIGILL, &previous_, nullptr); }

Traps Emulator::traps() const { return {tile_traps, vector_traps}; }

bool Emulator::tiles_are_released() const { return !tiles.configured(); }

}  // namespace jax_xsmm
