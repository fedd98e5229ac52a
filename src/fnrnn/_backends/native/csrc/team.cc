#include "team.h"

#include <atomic>
#include <thread>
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

// Spins briefly, then offers the core to others, in case the awaited thread needs it.
template <class Condition>
void wait_until(const Condition& condition) {
  constexpr Index kSpins = 1024;
  for (Index spins = 0; !condition(); ++spins) spins < kSpins ? relax() : std::this_thread::yield();
}

// One member's task. Member i prefers slot i, so its share of the weights stays in its own cache.
struct alignas(128) Slot {
  enum Status { kIdle, kOffered, kRunning };
  std::atomic<Status> status{kIdle};
  const void* task = nullptr;
  void (*call)(const void*, Index) = nullptr;

  bool is(Status wanted) const { return status.load(std::memory_order_acquire) == wanted; }

  void run_if_offered(Index index) {
    Status expected = kOffered;
    if (!is(kOffered) || !status.compare_exchange_strong(expected, kRunning)) return;
    call(task, index);
    status.store(kIdle, std::memory_order_release);
  }
};

}  // namespace

// Shared with the helpers, since one may start only after the team is gone.
struct Team::Board {
  explicit Board(Index size) : slots(size), absent(size - 1) {}

  void help(Index own) {
    const FlushSubnormals flush;
    --absent;
    while (true) {
      wait_until([&] { return slots[own].is(Slot::kOffered) || dismissed; });
      if (dismissed) return;
      slots[own].run_if_offered(own);
      if (absent > 0) run_offered(static_cast<Index>(slots.size()));
    }
  }

  void run_offered(Index count) {
    for (Index i = 1; i < count; ++i) slots[i].run_if_offered(i);
  }

  std::vector<Slot> slots;
  std::atomic<Index> absent;
  std::atomic<bool> dismissed{false};
};

Team::Team(Index size, const Schedule& schedule) : size_(size) {
  if (size == 1) return;
  const auto board = std::make_shared<Board>(size);
  try {
    for (Index i = 1; i < size; ++i) schedule([board, i] { board->help(i); });
  } catch (...) {
    board->dismissed = true;
    throw;
  }
  board_ = board;
}

Team::~Team() {
  if (board_) board_->dismissed = true;
}

void Team::fork(Index count, const void* task, void (*call)(const void*, Index)) {
  for (Index i = 1; i < count; ++i) {
    Slot& slot = board_->slots[i];
    slot.task = task;
    slot.call = call;
    slot.status.store(Slot::kOffered, std::memory_order_release);
  }
  call(task, 0);
  board_->run_offered(count);
  for (Index i = 1; i < count; ++i) wait_until([&] { return board_->slots[i].is(Slot::kIdle); });
}

FlushSubnormals::FlushSubnormals() : previous_(float_mode()) {
  set_float_mode(previous_ | kFlushBits);
}

FlushSubnormals::~FlushSubnormals() { set_float_mode(previous_); }

}  // namespace fnrnn
