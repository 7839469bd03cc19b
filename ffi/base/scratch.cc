#include "base/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <list>
#include <mutex>
#include <new>

namespace jax_xsmm {
namespace {

constexpr Index kHugePage = 2 << 20;

#ifdef JAX_XSMM_FRESH_SCRATCH  // For sanitizers, which cannot see an overrun within memory that is reused.
constexpr Index kStackBytes = 0, kPoolBytes = 0, kGranule = kLineBytes;
#else
constexpr Index kStackBytes = 4 << 20, kPoolBytes = 256 << 20, kGranule = kHugePage;
#endif

struct Block {
  char* data;
  Index bytes;
};

Block Allocate(Index bytes) {
  bytes = RoundUp(bytes, kGranule);
  char* data = static_cast<char*>(std::aligned_alloc(kGranule, bytes));
  if (!data) throw std::bad_alloc();
  PreferHugePages(data, bytes);
  return {data, bytes};
}

// Large blocks, shared by all threads. The least recently used go when there are too many.
class Pool {
 public:
  Block Take(Index bytes) {
    const std::lock_guard lock(mutex_);
    auto best = free_.end();
    for (auto block = free_.begin(); block != free_.end(); ++block) {
      if (block->bytes >= bytes && (best == free_.end() || block->bytes < best->bytes)) best = block;
    }
    if (best == free_.end()) {
      taken_.push_front({});  // Made now, so that giving the block back allocates nothing.
      try {
        return taken_.front() = Allocate(bytes);
      } catch (const std::bad_alloc&) {
        taken_.pop_front();
        ShrinkTo(0);
        throw;
      }
    }
    free_bytes_ -= best->bytes;
    taken_.splice(taken_.begin(), free_, best);
    return *best;
  }

  void GiveBack(void* data) {
    const std::lock_guard lock(mutex_);
    const auto block = std::find_if(taken_.begin(), taken_.end(), [&](const Block& one) { return one.data == data; });
    free_bytes_ += block->bytes;
    free_.splice(block->bytes > kPoolBytes ? free_.end() : free_.begin(), taken_, block);
    ShrinkTo(kPoolBytes);
  }

 private:
  void ShrinkTo(Index bytes) {
    for (; free_bytes_ > bytes; free_.pop_back()) {
      free_bytes_ -= free_.back().bytes;
      std::free(free_.back().data);
    }
  }

  std::mutex mutex_;
  std::list<Block> free_, taken_;
  Index free_bytes_ = 0;
};

Pool& SharedPool() {
  static Pool& pool = *new Pool;  // Never destroyed: XLA's threads may outlive static destructors.
  return pool;
}

// Small blocks come from a stack per thread, which takes no lock and returns memory that is still in cache.
struct Stack {
  ~Stack() { std::free(base); }
  char* base = nullptr;
  Index top = 0, blocks = 0;
};
thread_local Stack stack;

std::atomic<bool> huge_pages_allowed = true;

}  // namespace

Scratch::Scratch(Index elements, Type type) : pointer_{nullptr, type}, bytes_(0) {
  if (elements == 0) return;
  if (elements < 0 || elements > Index{1} << 56) throw std::bad_alloc();
  const Index bytes = RoundUp(elements * SizeOf(type), kLineBytes);
  Stack& own = stack;
  if (own.top + bytes > kStackBytes) {
    pointer_.data = SharedPool().Take(bytes).data;
    return;
  }
  if (!own.base) own.base = Allocate(kStackBytes).data;
  pointer_.data = own.base + own.top;
  own.top += bytes_ = bytes;
  ++own.blocks;
}

Scratch::~Scratch() {
  if (!pointer_) return;
  if (bytes_ == 0) {
    SharedPool().GiveBack(pointer_.data);
    return;
  }
  Stack& own = stack;
  if (as<char>() + bytes_ == own.base + own.top) own.top -= bytes_;
  if (--own.blocks == 0) own.top = 0;
}

void AllowHugePages(bool allowed) { huge_pages_allowed = allowed; }

void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  const Index address = reinterpret_cast<intptr_t>(data);
  const Index begin = RoundUp(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end && huge_pages_allowed) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jax_xsmm
