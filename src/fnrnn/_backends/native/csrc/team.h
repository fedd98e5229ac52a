// Fork and join on borrowed threads.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>

#include "problem.h"

namespace fnrnn {

// Borrowed threads. `schedule` may run a task on another thread, on this one, long after the call
// has ended, or never.
struct Pool {
  Index threads;
  std::function<void(std::function<void()>)> schedule;
};

// The calling thread, and helpers from a pool. A helper is asked for when there is first a task for
// it. It spins between tasks, because a time step is far shorter than a thread's wake-up, and goes
// back to the pool when none comes.
//
// The caller may itself be a worker of the pool, and the pool may be busy. So it runs every task
// that no helper has taken, and waits only for tasks that are running. Which thread runs a task
// never changes a result. Every member flushes subnormals, as XLA does.
class Team {
 public:
  // The most helpers, of all teams together, that wait in a pool's queue.
  static constexpr Index kMostQueued = 256;

  Team() = default;  // The calling thread alone.
  Team(Index wanted, const Pool& pool);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  Index size() const { return size_; }

  // Calls `task(i)` for every i below `count`, which is at most `size()`.
  template <class Task>
  void run(Index count, const Task& task) {
    if (count == 1) return task(Index{0});
    fork(count, 1, &task, call<Task>);
  }

  // Calls `task(range)` on ranges that cover `total` items, where one item takes about `cost`
  // multiply-adds. Too little work stays on the calling thread. Much work is cut finer than the
  // team, so that a fast core can take over from a slow or busy one. With `descends`, each member
  // takes its own pieces from the last to the first. It cuts no finer than `grain` items.
  template <class Task>
  void split(Index total, Index cost, const Task& task, bool descends = false, Index grain = 1) {
    if (size_ == 1) return task(Range{0, total});
    const Index work = total * cost, members = std::min({size_, total, work / kLeastTaskCost});
    if (members <= 1) return task(Range{0, total});
    const Index most = std::clamp<Index>(total / members / grain, 1, kMostPieces);
    const Index pieces = std::clamp<Index>(work / members / kLeastPieceCost, 1, most);
    const auto piece = [&task, total, pieces, descends, all = members * pieces](Index i) {
      task(share(total, descends ? i + pieces - 1 - 2 * (i % pieces) : i, all));
    };
    fork(members, pieces, &piece, call<decltype(piece)>);
  }

  // Handing a task over takes a few cache-line transfers, about as long as this much arithmetic.
  static constexpr Index kLeastTaskCost = 48 << 10;

 private:
  static constexpr Index kLeastPieceCost = 256 << 10, kMostPieces = 16;

  struct Board;

  template <class Task>
  static void call(const void* task, Index i) {
    (*static_cast<const Task*>(task))(i);
  }

  // Runs tasks 0 to `members * pieces`. Member m starts on the m-th run of `pieces` of them.
  void fork(Index members, Index pieces, const void* task, void (*call)(const void*, Index));

  void invite(Index member);

  Index size_ = 1;
  const Pool* pool_ = nullptr;
  std::shared_ptr<Board> board_;
};

// While this lives, the thread treats subnormal numbers as zero. Vanishing gradients would
// otherwise run many times slower.
class FlushSubnormals {
 public:
  FlushSubnormals();
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals();

 private:
  std::uint64_t previous_;
};

}  // namespace fnrnn
