#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "harness.h"
#include "pool.h"

namespace jax_xsmm {
namespace {

// The counts are plain integers, so that the thread sanitizer checks that each loop is ordered after the one before.
void CheckEachTaskRunsOnce(Team& team, Index count, int loops) {
  std::vector<int> runs(count);
  for (int loop = 1; loop <= loops; ++loop) {
    team.For(count, [&](Index task) { ++runs[task]; });
    Expect(std::count(runs.begin(), runs.end(), loop) == count, "a task did not run exactly once");
  }
}

void CheckLoops(Team& team) {
  for (const Index count : {0, 1, 2, 3, 7, 64, 1000}) CheckEachTaskRunsOnce(team, count, 50);
  for (Index parts = 0; parts < 10; ++parts) {
    std::vector<int> runs(parts);
    team.Split(parts, [&](Index part, Team& share) { CheckEachTaskRunsOnce(share, 5, 3), ++runs[part]; });
    Expect(std::count(runs.begin(), runs.end(), 1) == parts, "a part did not run exactly once");
  }
}

struct TaskFailure {};

void ExpectTaskFailure(FunctionRef<void()> body) {
  try {
    body();
  } catch (const TaskFailure&) {
    return;
  }
  Fail("a task's exception was lost");
}

// No task may still run when the exception arrives, since the caller's buffers then go.
void CheckExceptions(const Pool& pool, int threads) {
  for (const Index period : {1, 5, 16}) {
    std::atomic<int> running = 0;
    const auto task = [&](Index index) {
      if (index % period == period - 1) throw TaskFailure();
      ++running;
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      --running;
    };
    Team team(pool, threads), outer(pool, threads);
    ExpectTaskFailure([&] { team.For(16, task); });
    Expect(running == 0, "a loop threw before its tasks had ended");
    ExpectTaskFailure([&] { outer.Split(2, [&](Index, Team& share) { share.For(16, task); }); });
    Expect(running == 0, "a split threw before its tasks had ended");
  }
}

// The caller's task waits for the other one, which therefore runs on a helper.
void CheckExceptionOfHelper() {
  const Pool pool(1);
  Team team(pool, 2);
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> helped = false;
  ExpectTaskFailure([&] {
    team.For(2, [&](Index) {
      if (std::this_thread::get_id() != caller) {
        helped = true;
        throw TaskFailure();
      }
      while (!helped) std::this_thread::yield();
    });
  });
}

// Every thread of the pool is a caller, and their helpers queue behind more callers.
void CheckMoreCallersThanThreads() {
  const Pool pool(2);
  std::vector<std::future<void>> callers;
  for (int caller = 0; caller < 12; ++caller) {
    const auto call = std::make_shared<std::packaged_task<void()>>([&] {
      Team team(pool, 4);
      CheckLoops(team);
    });
    callers.push_back(call->get_future());
    pool([call] { (*call)(); });
  }
  for (std::future<void>& caller : callers) caller.get();
}

}  // namespace

void TestTeam(const Scope&) {
  for (const int pool_threads : {0, 1, 4}) {
    for (const int threads : {1, 2, 5, 64}) {
      const Pool pool(pool_threads);
      Team team(pool, threads);
      CheckLoops(team);
      CheckEachTaskRunsOnce(team, (1 << 20) + 3, 1);  // More tasks than tickets.
      CheckExceptions(pool, threads);
    }
  }
  CheckExceptionOfHelper();
  CheckMoreCallersThanThreads();
}

}  // namespace jax_xsmm
