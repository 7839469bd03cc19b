// Parallel loops on a thread pool that belongs to somebody else.
#pragma once

#include <functional>
#include <memory>

#include "base/function_ref.h"
#include "base/types.h"

namespace jax_xsmm {

// The calling thread and the helpers that it can recruit.
//
// The caller may itself be a thread of the pool, and a helper may not start until the caller has returned. So nothing
// waits for a helper to arrive: the caller claims tasks too, and waits only for those that others have claimed.
// Helpers stay for a moment after a loop, which makes the next one cheap enough to run once per time step.
class Team {
 public:
  using Schedule = FunctionRef<void(std::function<void()>)>;

  Team() = default;
  Team(Schedule schedule, int size) : schedule_(schedule), size_(size) {}
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int size() const { return size_; }

  // Gives up the threads that this many multiply-adds, or work that takes as long, would not pay for waking.
  void LimitTo(double work);

  // Runs task(0) to task(count - 1), and rethrows if one of them throws. A thread starts on the same share of each
  // loop, so what it read in one is in its cache for the next.
  void For(Index count, FunctionRef<void(Index)> task);

  // Like For, with the threads divided among the parts.
  void Split(Index parts, FunctionRef<void(Index, Team&)> task);

 private:
  class Board;

  Schedule schedule_;
  int size_ = 1;
  std::shared_ptr<Board> board_;  // Shared with helpers, which may arrive after the team is gone.
};

}  // namespace jax_xsmm
