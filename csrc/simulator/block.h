// The state of one running block, and its scheduler. A thread runs until it must wait; then the next in line runs.
#pragma once

#include <deque>
#include <map>
#include <span>
#include <utility>

#include "fault.h"
#include "fiber.h"
#include "races.h"
#include "sim/calls.h"
#include "tensor_map.h"

namespace tl::sim {

struct Block;

// Asynchronous work takes effect when it is waited for. Until then it is kept, with its commit group or its phase.
struct PendingCopy {
  void *to;
  const void *from;  // null for zeros
  u32 bytes, group;
};
struct PendingBox {
  Box box;
  u32 time;
  int thread, line;
  std::vector<char> rows = {};  // what a store has read, and not yet written
};
struct Wgmma {
  WgmmaShape shape;
  u64 a, b;
  bool accumulate;
  u32 group;
  std::array<void *, 128> c = {};
  std::array<const u32 *, 128> a_words = {};
};
struct BusyRegisters {
  const char *begin, *end;
  bool accumulator;
  u32 group;
  int line;
};

// Why a thread sleeps. `describe` is called only in a deadlock, and ends the sentence "thread 0 waits for ...".
struct Wait {
  std::string (*describe)(const void *closure);
  const void *closure;
  const char *hint;
};

// A thread's part in an instruction that several run together.
struct Meeting {
  const char *instruction;
  u32 mask;
  void *operands;
};

struct Thread {
  Block *block;
  int index, line = 0;
  Context context;
  const Wait *wait = nullptr;  // null unless asleep
  Meeting meeting{};
  Knowledge knows;
  std::array<u32, unit_count> committed{};  // the groups of each unit
  std::vector<PendingCopy> copies;
  std::vector<BusyRegisters> busy_registers;
  u32 idle_atomics = 0;

  int lane() const { return index % 32; }
  // The stamp that work given to `unit` now will have finished by.
  Stamp open_group(Unit unit) const { return {knows.happened.own[unit].agent, committed[unit] + 1}; }
  // Learns that all but the `pending` latest groups have finished, and returns the number of the last that has.
  u32 await_groups(Unit unit, int pending);
};

struct Warp {
  std::span<Thread> lanes;
  u32 live, meeting = 0;  // a bit for each lane
  bool at_barrier = false;
};

struct Warpgroup {
  std::span<Thread> threads;
  int registers;  // of each thread
  int arrived = 0;
  u32 meetings = 0;
  const char *instruction = nullptr;
  std::deque<Wgmma> wgmmas = {};
};

struct NamedBarrier {
  u32 arrived_warps = 0;
  int threads = 0;
  Signal signal;
};

struct Mbarrier {
  u32 agent;
  int arrivals, missing_arrivals, missing_bytes = 0;
  u32 phase = 0;
  Signal signal = {};
  std::vector<PendingBox> loads = {};
  std::vector<Thread *> waiting = {};
};

struct Launch {
  const Kernel &kernel;
  void **arguments;
  int threads;
  u32 shared_bytes;
  std::array<u32, 3> grid;
};

// An access this near to shared memory is taken to be aimed at it.
constexpr i64 shared_margin = 1 << 28;
constexpr u32 shared_capacity = 256 << 10;

// What an OS thread keeps from one block to the next.
struct Workspace {
  GuardedMemory shared{shared_capacity, shared_margin};
  std::deque<Stack> stacks;
  RaceChecker races;
};

struct Block {
  Block(const Launch &launch, std::array<int, 3> index, Workspace &workspace);
  // Returns false after a fault.
  bool run();

  template <class Describe> void sleep(Thread &thread, const char *hint, const Describe &describe) {
    const auto call = [](const void *closure) -> std::string { return (*static_cast<const Describe *>(closure))(); };
    const Wait wait{call, &describe, hint};
    thread.wait = &wait;
    switch_from(thread);
  }
  void wake(Thread &thread) {
    if (std::exchange(thread.wait, nullptr)) enqueue(thread);
  }
  void yield(Thread &thread) {
    enqueue(thread);
    switch_from(thread);
  }

  bool is_shared(const void *pointer) const { return u64(pointer) - u64(shared) + shared_margin < 2 * shared_margin; }
  // The offset of an instruction's operand, once it is known to be aligned and inside shared memory.
  u32 locate(const void *pointer, u32 bytes, u32 alignment, const char *what) const;
  void record(Thread &thread, Action action, u32 offset, u32 bytes) {
    races.record({thread.knows.now(), thread.line, u16(thread.index), action}, thread.knows, offset, bytes);
  }

  const Launch &launch;
  const std::array<int, 3> index;
  char *const shared;
  RaceChecker &races;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  u32 live_warps = 0, agents;
  int spare_registers = 0;  // in registers of each thread of one warpgroup
  std::array<NamedBarrier, 16> barriers;
  std::map<u32, Mbarrier> mbarriers;  // by offset
  std::map<const void *, Signal> atomic_signals;
  std::vector<PendingBox> stores;

 private:
  friend void fail(const char *, const std::string &, const char *, int);
  static void run_thread();
  void enqueue(Thread &thread) { ready[queued++ % ready.size()] = &thread; }
  void switch_from(Thread &thread);
  [[noreturn]] void report_deadlock() const;

  std::array<Thread *, 1024> ready;
  u32 queued = 0, resumed = 0;
  Context host;
  bool failed = false;
};

inline thread_local Thread *running;

// Has the signature of cuLaunchKernel.
int launch_kernel(const Kernel *kernel, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y, u32 block_z,
                  u32 shared_bytes, void *stream, void **arguments, void **extra);

// Counts a load's bytes towards the open phase of an mbarrier, and returns the stamp that the load will finish by.
Stamp count_load(Thread &thread, u64 *barrier, const Box &box);
void land_load(Block &block, const Box &box);

// What the other files do when a thread exits, when a block ends, and when a thread touches its own memory.
void leave_barriers(Thread &thread);
void finish_tma(Block &block);
void check_busy_registers(const Thread &thread, const void *pointer, size_t bytes, bool writes);

inline void touch_registers(const Thread &thread, const void *pointer, size_t bytes, bool writes) {
  if (!thread.busy_registers.empty()) check_busy_registers(thread, pointer, bytes, writes);
}

}  // namespace tl::sim
