#include "team.h"

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace fnrnn {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kFlushBits = 0x8040;  // MXCSR's FTZ and DAZ.
std::uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlushBits = 1 << 24;  // FPCR's FZ.
std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr std::uint64_t kFlushBits = 0;
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t) {}
void relax() {}
#endif

using Clock = std::chrono::steady_clock;

// A few times what it costs to wake a thread again.
constexpr std::chrono::microseconds kHelperPatience{100};

// Spins briefly, then offers the core to others, in case the awaited thread needs it. Returns false
// if `patience` runs out first.
template <class Condition>
bool wait_until(const Condition& condition, std::optional<Clock::duration> patience = {}) {
  constexpr Index kSpins = 1024;
  for (Index spins = 0; spins < kSpins; ++spins, relax()) {
    if (condition()) return true;
  }
  for (const auto start = Clock::now(); !condition(); std::this_thread::yield()) {
    if (patience && Clock::now() - start > *patience) return false;
  }
  return true;
}

std::atomic<Index> queued_helpers{0};

// Counts a helper as queued, until it starts or the pool drops it.
class Ticket {
 public:
  Ticket() { ++queued_helpers; }
  ~Ticket() { use(); }
  void use() { queued_helpers -= std::exchange(is_unused_, false); }

 private:
  bool is_unused_ = true;
};

// One member's tasks. Member i starts on slot i, so its share of the weights stays in its own
// cache.
struct alignas(128) Slot {
  // Whoever lowers `unclaimed` owns a task, and until it lowers `unfinished` the rest stays put.
  std::atomic<Index> unclaimed{0}, unfinished{0};
  std::atomic<bool> has_helper{false};  // One is at work, or has been asked for.
  Index end = 0;
  const void* task = nullptr;
  void (*call)(const void*, Index) = nullptr;

  void drain() {
    for (Index left = unclaimed; left > 0;) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      call(task, end - left);
      --unfinished;
      left = unclaimed;
    }
  }
};

}  // namespace

// Shared with the helpers, since one may start only after the team is gone.
struct Team::Board {
  explicit Board(Index size) : slots(size) {}

  void help(Index member) {
    // The pool has run this at once, on the thread that is to hand out the tasks.
    if (std::this_thread::get_id() == caller) return;
    const FlushSubnormals flush;
    --absent;
    while (await_task(slots[member])) {
      slots[member].drain();
      if (absent > 0 || in_pieces) drain_after(member, static_cast<Index>(slots.size()));
    }
  }

  // Returns false if the helper is to leave.
  bool await_task(Slot& slot) const {
    if (wait_until([&] { return slot.unclaimed > 0 || dismissed; }, kHelperPatience)) {
      return !dismissed;
    }
    slot.has_helper = false;
    // The caller may have posted a task just now, and still seen a helper.
    return slot.unclaimed > 0 && !slot.has_helper.exchange(true);
  }

  void drain_after(Index member, Index members) {
    for (Index i = 1; i < members; ++i) slots[(member + i) % members].drain();
  }

  std::vector<Slot> slots;
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<Index> absent{0};  // Helpers that were asked for and have not come.
  std::atomic<bool> dismissed{false}, in_pieces{false};
};

Team::Team(Index wanted, const Pool& pool)
    : size_(std::max<Index>(std::min(wanted, pool.threads), 1)), pool_(&pool) {
  if (size_ > 1) board_ = std::make_shared<Board>(size_);
}

Team::~Team() {
  if (board_) board_->dismissed = true;
}

void Team::fork(Index members, Index pieces, const void* task, void (*call)(const void*, Index)) {
  Board& board = *board_;
  if (board.in_pieces != (pieces > 1)) board.in_pieces = pieces > 1;
  for (Index i = members - 1; i >= 0; --i) {
    Slot& slot = board.slots[i];
    slot.task = task;
    slot.call = call;
    slot.end = (i + 1) * pieces;
    slot.unfinished.store(pieces, std::memory_order_relaxed);
    slot.unclaimed = pieces;
    if (i > 0 && !slot.has_helper) invite(i);
  }
  board.slots[0].drain();
  board.drain_after(0, members);
  for (Index i = 0; i < members; ++i) wait_until([&] { return board.slots[i].unfinished == 0; });
}

void Team::invite(Index member) {
  if (queued_helpers >= kMostQueued || board_->slots[member].has_helper.exchange(true)) return;
  ++board_->absent;
  try {
    pool_->schedule([board = board_, member, ticket = std::make_shared<Ticket>()] {
      ticket->use();
      board->help(member);
    });
  } catch (const std::bad_alloc&) {
    // Other helpers are running tasks that lie on this stack. To go without one is always right.
  }
}

FlushSubnormals::FlushSubnormals() : previous_(float_mode()) {
  set_float_mode(previous_ | kFlushBits);
}

FlushSubnormals::~FlushSubnormals() { set_float_mode(previous_); }

}  // namespace fnrnn
