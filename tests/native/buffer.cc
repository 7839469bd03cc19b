#include "buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "harness.h"

namespace jax_xsmm {
namespace {

constexpr char kSentinel = char(0xFF);
const Index kPage = sysconf(_SC_PAGESIZE);

template <class Body>
auto WithElement(Pointer array, Index index, const Body& body) {
  switch (array.type) {
    case Type::kF32:
      return body(array.as<float>()[index]);
    case Type::kS32:
      return body(array.as<int32_t>()[index]);
    case Type::kU32:
      return body(array.as<uint32_t>()[index]);
    case Type::kBf16:
    case Type::kU16:
      return body(array.as<uint16_t>()[index]);
    case Type::kS8:
      return body(array.as<int8_t>()[index]);
    default:
      return body(array.as<uint8_t>()[index]);
  }
}

void Write(Pointer array, Index index, double value) {
  if (array.type == Type::kBf16) value = std::bit_cast<uint32_t>(float(value)) >> 16;
  WithElement(array, index, [&](auto& element) { element = value; });
}

// What a type can store in place of `value`, and how far rounding may take it from there.
std::pair<double, double> Stored(double value, Type type) {
  if (type == Type::kF32 || type == Type::kBf16) return {value, type == Type::kF32 ? 0 : 0x1p-8 * std::abs(value)};
  if (type == Type::kS32) return {std::clamp<double>(value, INT32_MIN, INT32_MAX), 0.5};
  const double low = type == Type::kS8 ? -128 : 0;
  return {std::clamp(value, low, low + 255), 0.5};
}

}  // namespace

double Rounded(double value, Type type) {
  if (type == Type::kF32) return float(value);
  const uint32_t bits = std::bit_cast<uint32_t>(float(value)), below = bits & 0xFFFF0000, rest = bits - below;
  const bool up = rest > 0x8000 || (rest == 0x8000 && (below & 0x10000));
  return std::bit_cast<float>(up ? below + 0x10000 : below);
}

Values Rounded(Values values, Type type) {
  for (double& value : values) value = Rounded(value, type);
  return values;
}

double Read(Pointer array, Index index) {
  if (array.type == Type::kBf16) return std::bit_cast<float>(uint32_t{array.as<uint16_t>()[index]} << 16);
  return WithElement(array, index, [](auto element) { return double(element); });
}

Memory::~Memory() {
  for (const Mapping& mapping : mappings_) munmap(mapping.begin - kPage, mapping.end - mapping.begin + 2 * kPage);
}

Pointer Memory::Output(Index count, Type type) {
  const Index bytes = count * SizeOf(type), span = RoundUp(bytes + gap_, kPage);
  void* const pages = mmap(nullptr, span + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Expect(pages != MAP_FAILED, "mmap failed");
  char *const begin = static_cast<char*>(pages) + kPage, *const end = begin + span;
  char* const data = edge_ == Edge::kFront ? begin : end - gap_ - bytes;
  mappings_.push_back({begin, end, data, data + bytes});
  Expect(span == 0 || mprotect(begin, span, PROT_READ | PROT_WRITE) == 0, "mprotect failed");
  std::memset(begin, kSentinel, span);
  return {data, type};
}

Pointer Memory::Writable(const Array& array) {
  const Pointer pointer = Output(array.size(), array.type);
  for (Index i = 0; i < array.size(); ++i) Write(pointer, i, array[i]);
  return pointer;
}

Pointer Memory::Input(const Array& array) {
  const Pointer pointer = Writable(array);
  const Mapping& own = mappings_.back();
  Expect(own.begin == own.end || mprotect(own.begin, own.end - own.begin, PROT_READ) == 0, "mprotect failed");
  return pointer;
}

Operand Memory::Kernel(const Array& kernel, Index depth, Index units, Index gates, bool packed) {
  if (!packed) return Operand::ByColumns({Input(kernel), gates * units});
  const Index per_word = kWordBytes / SizeOf(kernel.type), panels = std::max<Index>(CeilDiv(units, kPanel), 1);
  const Index stride = RoundUp(std::max<Index>(depth, 1), per_word) * kPanel;
  // An optimiser may leave anything in the padding.
  Array result{kernel.type, Values(gates * panels * stride, NAN)};
  for (Index k = 0; k < depth; ++k) {
    for (Index column = 0; column < gates * units; ++column) {
      const Index unit = column % units, panel = column / units * panels + unit / kPanel;
      result.values[panel * stride + (k / per_word * kPanel + unit % kPanel) * per_word + k % per_word] =
          kernel[k * gates * units + column];
    }
  }
  return Operand::Panels(Input(result), stride);
}

void Memory::CheckSentinels() const {
  const auto intact = [](char* begin, char* end) { return std::count(begin, end, kSentinel) == end - begin; };
  for (const Mapping& mapping : mappings_) {
    Expect(intact(mapping.begin, mapping.data) && intact(mapping.data_end, mapping.end), "a write missed its buffer");
  }
}

void ExpectClose(const std::string& name, Pointer actual, const Values& expected, double tolerance) {
  if (!actual) return;
  double scale = 1;
  for (const double value : expected) scale = std::max(scale, std::abs(value));
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto [wanted, rounding] = Stored(expected[i], actual.type);
    if (std::abs(Read(actual, i) - wanted) <= tolerance * scale + rounding) continue;
    Fail(name + "[" + std::to_string(i) + "] is " + std::to_string(Read(actual, i)) + ", not " +
         std::to_string(wanted));
  }
}

}  // namespace jax_xsmm
