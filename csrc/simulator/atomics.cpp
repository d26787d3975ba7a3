// With -fsanitize=thread, g++ calls these in place of its atomic builtins.
#include "grid.h"

namespace tl::sim {
namespace {

bool acquires(int order) { return order != __ATOMIC_RELAXED && order != __ATOMIC_RELEASE; }
bool releases(int order) { return order >= __ATOMIC_RELEASE; }

// A thread whose atomics change nothing may be spinning on a flag, so others must get a turn.
void note_idle(Thread &thread, bool takes_turns) {
  constexpr u32 thread_turn = 16, cluster_turn = 256;
  Cluster &cluster = thread.block->cluster;
  ++cluster.grid.idle_atomics;
  cluster.grid.last_spinner = &thread;
  if (++thread.idle_atomics == cluster_turn) cluster.pause(thread);
  else if (takes_turns || thread.idle_atomics % thread_turn == 0) thread.block->yield(thread);
}

// Replaces the value by `update` of it, and returns the old one.
template <class T, class Update> T atomically(T *at, Action action, int order, Update update) {
  Thread &thread = *running;
  Block &block = *thread.block;
  auto &signals = block.cluster.atomic_signals;
  if (u64(at) % sizeof(T)) report_misaligned(at, sizeof(T));
  if (block.is_shared(at)) block.locate(at, sizeof(T), 1, "an atomic");
  if (acquires(order))
    if (auto found = signals.find(at); found != signals.end())
      found->second.acquire(thread.knows);
  if (block.is_shared(at)) block.record(thread, action, shared_address(at), sizeof(T));
  if (action == Action::atomic_update && releases(order)) {
    Signal &signal = signals[at];
    signal.release(thread.knows);
    signal.publish();
  }
  // All who wait on a counter must see it reached before any goes on. One who saw it later would also learn what
  // others had done since, which would hide their races.
  const bool takes_turns = order != __ATOMIC_RELAXED && block.is_shared(at);
  // Launches from other OS threads may share the tensor.
  T old = __atomic_load_n(at, __ATOMIC_SEQ_CST);
  while (T(update(old)) != old)
    if (__atomic_compare_exchange_n(at, &old, T(update(old)), false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
      thread.idle_atomics = 0;
      block.cluster.grid.note_progress();
      if (takes_turns) block.yield(thread);
      return old;
    }
  note_idle(thread, takes_turns);
  return old;
}

template <class T> bool compare_exchange(T *at, T *expected, T value, int order) {
  const T guess = *expected;
  *expected = atomically(at, Action::atomic_update, order, [=](T old) { return old == guess ? value : old; });
  return *expected == guess;
}

}  // namespace

#define TL_UPDATE(bits, name, result)                                                                                  \
  u##bits __tsan_atomic##bits##_##name(u##bits *at, u##bits value, int order) {                                        \
    return atomically(at, Action::atomic_update, order, [=]([[maybe_unused]] u##bits old) { return result; });         \
  }
#define TL_ATOMICS(bits)                                                                                               \
  u##bits __tsan_atomic##bits##_load(u##bits *at, int order) {                                                         \
    return atomically(at, Action::atomic_read, order, [](u##bits old) { return old; });                                \
  }                                                                                                                    \
  bool __tsan_atomic##bits##_compare_exchange_strong(u##bits *at, u##bits *expected, u##bits value, int order, int) {  \
    return compare_exchange(at, expected, value, order);                                                               \
  }                                                                                                                    \
  TL_UPDATE(bits, store, value)                                                                                        \
  TL_UPDATE(bits, exchange, value)                                                                                     \
  TL_UPDATE(bits, fetch_add, old + value)                                                                              \
  TL_UPDATE(bits, fetch_and, old & value)                                                                              \
  TL_UPDATE(bits, fetch_or, old | value)                                                                               \
  TL_UPDATE(bits, fetch_xor, old ^ value)

#pragma GCC visibility push(default)
extern "C" {
TL_ATOMICS(8)
TL_ATOMICS(16)
TL_ATOMICS(32)
TL_ATOMICS(64)
}
#pragma GCC visibility pop

}  // namespace tl::sim
