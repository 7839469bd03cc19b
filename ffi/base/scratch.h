// Temporary memory. Fresh pages cost more than most kernels do, so it is kept between calls.
#pragma once

#include "base/types.h"

namespace jax_xsmm {

// Uninitialised memory, aligned to a cache line. Create and destroy it on one thread. Throws std::bad_alloc.
class Scratch {
 public:
  explicit Scratch(Index elements, Type type = Type::kF32);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  Pointer pointer() const { return pointer_; }
  template <class T = float>
  T* as() const {
    return pointer_.as<T>();
  }

 private:
  Pointer pointer_;
  Index bytes_;  // Taken from the stack of the thread; 0 for a block of the shared pool.
};

// Asks for huge pages behind a large buffer that is about to be written, which saves most of its page faults.
void PreferHugePages(void* data, Index bytes);
void AllowHugePages(bool allowed);

}  // namespace jax_xsmm
