#pragma once

#include <type_traits>

namespace jax_xsmm {

template <class Signature>
class FunctionRef;

// A callable that is borrowed, not owned: std::function without the allocation.
template <class... Arguments>
class FunctionRef<void(Arguments...)> {
 public:
  FunctionRef() = default;
  template <class Callable, class = std::enable_if_t<!std::is_same_v<Callable, FunctionRef>>>
  FunctionRef(const Callable& callable)
      : callable_(&callable),
        call_([](const void* self, Arguments... arguments) { (*static_cast<const Callable*>(self))(arguments...); }) {}

  explicit operator bool() const { return call_ != nullptr; }
  void operator()(Arguments... arguments) const { call_(callable_, arguments...); }

 private:
  const void* callable_ = nullptr;
  void (*call_)(const void*, Arguments...) = nullptr;
};

}  // namespace jax_xsmm
