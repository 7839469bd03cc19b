#include "xla/call.h"

#include <algorithm>

#include "base/scratch.h"

namespace jax_xsmm {
namespace {

// XLA has allocated every buffer, so its size fits; but an empty one can claim any size for its other axes.
Index Product(std::span<const int64_t> sizes) {
  double bound = 1;
  Index product = 1;
  for (const Index size : sizes) {
    bound *= std::max<Index>(size, 1);
    Call::Require(bound < 0x1p48, "a buffer", "is too large");
    product *= size;
  }
  return product;
}

std::string Describe(std::span<const int64_t> sizes) {
  std::string text;
  for (const Index size : sizes) text += (text.empty() ? "" : ", ") + (size < 0 ? "any" : std::to_string(size));
  return "[" + text + "]";
}

}  // namespace

Pointer Array::operator[](Index group) const {
  Index offset = 0, stride = size_;
  for (size_t axis = groups_.size(); axis-- > 0; group /= groups_[axis]) {
    if (own_groups_[axis] != 1) offset += group % groups_[axis] * stride;
    stride *= own_groups_[axis];
  }
  return data_ + offset;
}

Call::Call(std::vector<RawBuffer> operands, std::vector<RawBuffer> results, Index group_axes, const Backend& backend,
           Team& team)
    : operands_(std::move(operands)), results_(std::move(results)), backend_(backend), team_(team) {
  Require(!results_.empty(), "the call", "has no results");
  Require(group_axes >= 0 && size_t(group_axes) <= results_[0].dimensions.size(), "groups", "is out of range");
  groups_ = results_[0].dimensions.first(group_axes);
  const Size any;
  Operand("ballast", {Type::kS32}, {any}, kOptional);
}

Array Call::Operand(std::string_view name, Types types, Shape shape, bool required) {
  return Claim(operands_, name, types, shape, required);
}

Array Call::Result(std::string_view name, Types types, Shape shape, bool required) {
  return Claim(results_, name, types, shape, required);
}

bool Call::HasOperand(std::string_view name) const {
  return std::any_of(operands_.begin(), operands_.end(), [&](const RawBuffer& buffer) { return buffer.name == name; });
}

Array Call::Claim(std::vector<RawBuffer>& buffers, std::string_view name, Types types, Shape shape, bool required) {
  const auto buffer =
      std::find_if(buffers.begin(), buffers.end(), [&](const RawBuffer& one) { return one.name == name; });
  Require(buffer != buffers.end() || !required, name, "is missing");
  if (buffer == buffers.end()) return {};
  buffer->claimed = true;
  Require(buffer->data && std::count(types.begin(), types.end(), buffer->data.type), name, "has the wrong type");

  const std::span<const int64_t> sizes = buffer->dimensions;
  bool fits = sizes.size() == groups_.size() + shape.size();
  for (size_t axis = 0; fits && axis < groups_.size(); ++axis) {
    fits = sizes[axis] == groups_[axis] || (sizes[axis] == 1 && &buffers == &operands_);
  }
  for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
    Index& expected = shape.begin()[axis].get().value_;
    if (expected < 0) expected = sizes[groups_.size() + axis];
    fits = expected == sizes[groups_.size() + axis];
  }
  if (!fits) {
    std::vector<int64_t> expected(groups_.begin(), groups_.end());
    for (const Size& size : shape) expected.push_back(size.value_);
    Require(false, name, "must have shape " + Describe(expected) + ", got " + Describe(sizes));
  }
  Product(sizes);
  return {buffer->data, sizes.first(groups_.size()), groups_, Product(sizes.subspan(groups_.size()))};
}

Index Call::Begin(double work) {
  for (const auto* buffers : {&operands_, &results_}) {
    for (const RawBuffer& buffer : *buffers) Require(buffer.claimed, buffer.name, "is not expected in this call");
  }
  Index written = 0;
  for (const RawBuffer& result : results_) {
    const Index bytes = Product(result.dimensions) * SizeOf(result.data.type);
    PreferHugePages(result.data.data, bytes);
    written += bytes;
  }
  if (written == 0) return 0;
  const Index groups = Product(groups_);
  team_.LimitTo(work * groups);
  return groups;
}

void Call::ForEachGroup(double work, FunctionRef<void(Index, const Backend&, Team&)> body) {
  const Index groups = Begin(work);
  team_.Split(groups, [&](Index group, Team& share) { body(group, backend_, share); });
}

void Call::ForEachRun(double work, Index most, FunctionRef<void(Index, Index)> body) {
  const Index groups = Begin(work), line = Neighbours(), runs = CeilDiv(line, most);
  team_.For(groups ? groups / line * runs : 0, [&](Index run) {
    const Index first = run % runs * most;
    body(run / runs * line + first, std::min(most, line - first));
  });
}

}  // namespace jax_xsmm
