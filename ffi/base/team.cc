#include "base/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <vector>

namespace jax_xsmm {
namespace {

constexpr double kWorkPerWakeUp = 1.5e6;
constexpr auto kHelperPatience = std::chrono::microseconds(300);

// Spins at first. Later it yields, since the thread that it waits for may need this core.
class Backoff {
 public:
  // Returns whether the wait has become a long one.
  bool Wait() {
    if (++spins_ > 512) {
      std::this_thread::yield();
      return true;
    }
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // Most cores take `yield` for nothing at all.
#endif
    return false;
  }

 private:
  Index spins_ = 0;
};

}  // namespace

// Where the caller posts a loop and the threads claim its tasks.
class Team::Board {
 public:
  explicit Board(int seats) : seats_(seats) {}

  void Post(Index count, int threads, FunctionRef<void(Index)> task) {
    task_ = task;
    count_ = count;
    tickets_ = std::min<Index>(count, 1 << 20);
    unfinished_.store(tickets_, std::memory_order_relaxed);
    for (int seat = 0; seat < threads; ++seat) {
      const uint64_t first = tickets_ * seat / threads, end = tickets_ * (seat + 1) / threads;
      seats_[seat].range.store(end << 32 | first, std::memory_order_release);
    }
    posts_.fetch_add(1, std::memory_order_release);
  }

  bool TakeSeat(int seat) {
    std::atomic<bool>& taken = seats_[seat].taken;
    return !taken.load(std::memory_order_relaxed) && !taken.exchange(true);
  }

  // Runs this seat's tasks, and then any that others have not started.
  void Work(int seat) {
    Index finished = 0;
    for (size_t offset = 0; offset < seats_.size(); ++offset) {
      std::atomic<uint64_t>& range = seats_[(seat + offset) % seats_.size()].range;
      for (uint64_t seen = range.load(std::memory_order_relaxed); (seen & 0xFFFFFFFF) < seen >> 32;) {
        if (!range.compare_exchange_weak(seen, seen + 1, std::memory_order_acquire)) continue;
        Run(seen++ & 0xFFFFFFFF);
        ++finished;
      }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void Help(int seat) {
    for (Index served = 0; AwaitPostAfter(served);) {
      served = posts_.load(std::memory_order_acquire);
      Work(seat);
    }
    seats_[seat].taken = false;
  }

  void AwaitTasks() {
    for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) backoff.Wait();
    if (failed_) std::rethrow_exception(failure_);
  }

  void Close() { closed_ = true; }

 private:
  struct alignas(64) Seat {
    std::atomic<uint64_t> range{0};  // The next ticket in the low half, and the end in the high half.
    std::atomic<bool> taken{false};
  };

  // Holding a ticket keeps the caller waiting, so the loop that it belongs to is the one still posted.
  void Run(Index ticket) {
    try {
      const Index share = CeilDiv(count_, tickets_);
      for (Index index = ticket * share; index < std::min(count_, (ticket + 1) * share); ++index) task_(index);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  bool AwaitPostAfter(Index served) const {
    const auto deadline = std::chrono::steady_clock::now() + kHelperPatience;
    for (Backoff backoff; posts_.load(std::memory_order_relaxed) == served;) {
      if (closed_ || (backoff.Wait() && std::chrono::steady_clock::now() > deadline)) return false;
    }
    return true;
  }

  std::vector<Seat> seats_;
  alignas(64) std::atomic<Index> posts_{0};
  FunctionRef<void(Index)> task_;
  Index count_ = 0, tickets_ = 0;
  std::atomic<bool> closed_{false}, failed_{false};
  std::exception_ptr failure_;
  alignas(64) std::atomic<Index> unfinished_{0};
};

Team::~Team() {
  if (board_) board_->Close();
}

void Team::LimitTo(double work) { size_ = std::clamp<double>(work / kWorkPerWakeUp, 1, size_); }

void Team::For(Index count, FunctionRef<void(Index)> task) {
  const int threads = std::min<Index>(count, size_);
  if (threads <= 1) {
    for (Index index = 0; index < count; ++index) task(index);
    return;
  }
  if (!board_) board_ = std::make_shared<Board>(size_);
  for (int seat = 1; seat < threads; ++seat) {
    if (board_->TakeSeat(seat)) schedule_([board = board_, seat] { board->Help(seat); });
  }
  board_->Post(count, threads, task);
  board_->Work(0);
  board_->AwaitTasks();
}

void Team::Split(Index parts, FunctionRef<void(Index, Team&)> task) {
  // Whole rounds give each part one thread. The parts left over share all threads.
  const Index left_over = parts % size_, in_rounds = parts - left_over;
  For(in_rounds, [&](Index part) {
    Team alone;
    task(part, alone);
  });
  if (left_over == 1) return task(in_rounds, *this);
  For(left_over, [&](Index part) {
    Team share(schedule_, size_ / left_over);
    task(in_rounds + part, share);
  });
}

}  // namespace jax_xsmm
