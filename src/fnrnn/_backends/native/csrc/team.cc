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

// One member's tasks. Member i starts on slot i, so its share of the weights stays in its own
// cache.
struct alignas(128) Slot {
  // Whoever lowers `unclaimed` owns a task, and until it lowers `unfinished` the rest stays put.
  std::atomic<Index> unclaimed{0}, unfinished{0};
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
  explicit Board(Index size) : slots(size), absent(size - 1) {}

  void help(Index own) {
    const FlushSubnormals flush;
    --absent;
    while (true) {
      wait_until([&] { return slots[own].unclaimed > 0 || dismissed; });
      if (dismissed) return;
      slots[own].drain();
      if (absent > 0 || in_pieces) drain_after(own, static_cast<Index>(slots.size()));
    }
  }

  void drain_after(Index own, Index members) {
    for (Index i = 1; i < members; ++i) slots[(own + i) % members].drain();
  }

  std::vector<Slot> slots;
  std::atomic<Index> absent;
  std::atomic<bool> dismissed{false}, in_pieces{false};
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

void Team::fork(Index members, Index pieces, const void* task, void (*call)(const void*, Index)) {
  Board& board = *board_;
  if (board.in_pieces != (pieces > 1)) board.in_pieces = pieces > 1;
  for (Index i = members - 1; i >= 0; --i) {
    Slot& slot = board.slots[i];
    slot.task = task;
    slot.call = call;
    slot.end = (i + 1) * pieces;
    slot.unfinished.store(pieces, std::memory_order_relaxed);
    slot.unclaimed.store(pieces, std::memory_order_release);
  }
  board.slots[0].drain();
  board.drain_after(0, members);
  for (Index i = 0; i < members; ++i) wait_until([&] { return board.slots[i].unfinished == 0; });
}

FlushSubnormals::FlushSubnormals() : previous_(float_mode()) {
  set_float_mode(previous_ | kFlushBits);
}

FlushSubnormals::~FlushSubnormals() { set_float_mode(previous_); }

}  // namespace fnrnn
