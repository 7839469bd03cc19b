// One call from XLA, with its buffers checked against what the handler expects.
//
// The attributes "operands" and "results" name the buffers in order, separated by commas, so that any may be left out.
// Each buffer starts with "groups" axes of independent problems; an operand's may have size 1, to serve every group.
// Any call may have an operand "ballast", which is there for XLA to count and is not read.
#pragma once

#include <functional>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/team.h"
#include "kernels/backend.h"

namespace jax_xsmm {

// The size of an axis. The first buffer to have that axis sets it, and the others must agree.
class Size {
 public:
  Size() = default;
  explicit Size(Index value) : value_(value) {}
  operator Index() const { return value_ < 0 ? 0 : value_; }

 private:
  friend class Call;
  mutable Index value_ = -1;
};

using Shape = std::initializer_list<std::reference_wrapper<const Size>>;
using Types = std::initializer_list<Type>;

struct RawBuffer {
  std::string_view name;
  Pointer data;  // Null if its type is none of ours.
  std::span<const int64_t> dimensions;
  bool claimed = false;
};

// A checked buffer, or an absent one.
class Array {
 public:
  Array() = default;
  Array(Pointer data, std::span<const int64_t> own_groups, std::span<const int64_t> groups, Index size)
      : data_(data), own_groups_(own_groups), groups_(groups), size_(size) {}

  explicit operator bool() const { return bool(data_); }
  Type type() const { return data_.type; }
  Index size() const { return size_; }  // Of one group.
  Pointer operator[](Index group) const;
  // Whether neighbours along the last group axis have the same data.
  bool IsShared() const { return !own_groups_.empty() && own_groups_.back() == 1; }

 private:
  Pointer data_;
  std::span<const int64_t> own_groups_, groups_;
  Index size_ = 0;
};

// What a handler needs of XLA. Everything here throws std::invalid_argument on a malformed call.
class Call {
 public:
  Call(std::vector<RawBuffer> operands, std::vector<RawBuffer> results, Index group_axes, const Backend& backend,
       Team& team);
  virtual ~Call() = default;

  const Backend& backend() const { return backend_; }

  Array Operand(std::string_view name, Types types, Shape shape, bool required = true);
  Array Result(std::string_view name, Types types, Shape shape, bool required = true);
  bool HasOperand(std::string_view name) const;

  virtual int64_t Integer(std::string_view name) const = 0;
  virtual float Float(std::string_view name) const = 0;
  virtual std::span<const int64_t> Integers(std::string_view name) const = 0;
  virtual std::span<const float> Floats(std::string_view name) const = 0;

  // An attribute that picks one of `count` things.
  Index Code(std::string_view name, Index count) const {
    const int64_t code = Integer(name);
    Require(code >= 0 && code < count, name, "is not a known code");
    return code;
  }

  static void Require(bool condition, std::string_view name, std::string_view complaint) {
    if (!condition) throw std::invalid_argument(std::string(name) + " " + std::string(complaint));
  }

  // Runs each group, given what one costs in multiply-adds. Every buffer must have been asked for by now.
  void ForEachGroup(double work, FunctionRef<void(Index, const Backend&, Team&)> body);
  // The same for groups so small that body(first, count) takes up to `most` neighbours along the last axis at once.
  void ForEachRun(double work, Index most, FunctionRef<void(Index, Index)> body);
  Index Neighbours() const { return groups_.empty() ? 1 : groups_.back(); }

 private:
  // Returns the groups that there are to run.
  Index Begin(double work);
  Array Claim(std::vector<RawBuffer>& buffers, std::string_view name, Types types, Shape shape, bool required);

  std::vector<RawBuffer> operands_, results_;
  std::span<const int64_t> groups_;
  const Backend& backend_;
  Team& team_;
};

constexpr bool kOptional = false;
inline constexpr Types kFloats = {Type::kF32, Type::kBf16}, kFloat32 = {Type::kF32};

}  // namespace jax_xsmm
