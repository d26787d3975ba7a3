// An mbarrier's state is kept beside shared memory. Its own word holds a mark, which shows if something overwrites it.
#include "block.h"

namespace tl::sim {
namespace {

constexpr u64 initialised = 0x7265'6972'7261'626d;
constexpr int largest_count = (1 << 20) - 1;

std::string name(const Block &block, const u64 *word) {
  return text("the mbarrier at byte ", reinterpret_cast<const char *>(word) - block.shared);
}

Mbarrier &find(Thread &thread, u64 *word) {
  Block &block = *thread.block;
  const u32 offset = block.locate(word, 8, 8, "an mbarrier");
  block.record(thread, Action::atomic_read, offset, 8);
  const auto found = block.mbarriers.find(offset);
  if (found == block.mbarriers.end() || *word != initialised)
    fail("invalid instruction",
         text("thread ", thread.index, " uses ", name(block, word), ", which is not initialised or was overwritten"),
         "initialise it in one thread, sync the block before its first use, and keep buffers clear of it");
  return found->second;
}

Stamp open_phase(const Mbarrier &barrier) { return {barrier.agent, barrier.phase + 1}; }

void advance_if_complete(Block &block, Mbarrier &barrier) {
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  barrier.signal.add(open_phase(barrier));
  barrier.signal.publish();
  ++barrier.phase;
  barrier.missing_arrivals = barrier.arrivals;
  for (Thread *thread : barrier.waiting) block.wake(*thread);
  barrier.waiting.clear();
}

std::string shortfall(const Mbarrier &barrier) {
  const int arrivals = barrier.missing_arrivals, bytes = barrier.missing_bytes;
  const std::string of_arrivals =
      arrivals ? text("lacks ", arrivals, " of ", counted(barrier.arrivals, "arrival")) : "";
  const std::string of_bytes = bytes > 0   ? text("lacks ", counted(bytes, "byte"))
                               : bytes < 0 ? text("got ", counted(-bytes, "byte"), " more than it expects")
                                           : "";
  return text(of_arrivals, arrivals && bytes ? " and " : "", of_bytes);
}

}  // namespace

void barrier_init(u64 *word, int arrivals) {
  Thread &thread = *running;
  Block &block = *thread.block;
  const u32 offset = block.locate(word, 8, 8, "an mbarrier");
  if (arrivals < 1 || arrivals > largest_count)
    fail("invalid instruction", text(name(block, word), " is initialised for ", arrivals, " arrivals"),
         "an mbarrier counts 1 to 2**20 - 1 arrivals");
  block.record(thread, Action::write, offset, 8);
  *word = initialised;
  block.mbarriers.insert_or_assign(offset, Mbarrier{block.agents++, arrivals, arrivals});
}

void barrier_arrive(u64 *word, int expected_bytes) {
  Thread &thread = *running;
  Block &block = *thread.block;
  Mbarrier &barrier = find(thread, word);
  if (barrier.missing_arrivals == 0)
    fail("invalid instruction",
         text("thread ", thread.index, " arrives on ", name(block, word), ", whose phase ", barrier.phase,
              " has all its arrivals and ", shortfall(barrier)),
         "check the count that it was initialised with, and expect exactly the bytes that its loads bring");
  barrier.signal.release(thread.knows);
  barrier.missing_bytes += expected_bytes;
  --barrier.missing_arrivals;
  advance_if_complete(block, barrier);
}

Stamp count_load(Thread &thread, u64 *word, const Box &box) {
  Mbarrier &barrier = find(thread, word);
  const Stamp stamp = open_phase(barrier);
  barrier.loads.push_back({box, stamp.time, thread.index, thread.line});
  barrier.missing_bytes -= box.map.box_bytes();
  advance_if_complete(*thread.block, barrier);
  return stamp;
}

void barrier_wait(u64 *word, int parity) {
  Thread &thread = *running;
  Block &block = *thread.block;
  Mbarrier &barrier = find(thread, word);
  while (barrier.phase % 2 == u32(parity & 1)) {
    barrier.waiting.push_back(&thread);
    block.sleep(thread, "check the wait's parity, the mbarrier's count, and the bytes that each phase expects", [&] {
      return text("phase ", barrier.phase, " of ", name(block, word), ", which ", shortfall(barrier));
    });
  }
  barrier.signal.acquire(thread.knows);
  block.races.mark_awaited({barrier.agent, barrier.phase});
  std::erase_if(barrier.loads, [&](const PendingBox &load) {
    if (load.time <= barrier.phase) land_load(block, load.box);
    return load.time <= barrier.phase;
  });
}

}  // namespace tl::sim
