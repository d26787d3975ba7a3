// WGMMA. A warpgroup issues it as one, and it runs when the first of its threads waits for it.
#include "meetings.h"
#include "products.h"

namespace tl::sim {
namespace {

// Calls `visit(offset in shared memory, index along M or N, index along the depth)` for the first element of every
// 16 bytes of an operand. These are the PTX manual's canonical layouts.
template <class Visit> void for_each_chunk(u64 descriptor, int extent, Format format, bool transposed, Visit visit) {
  const auto field = [&](int shift) -> u32 { return (descriptor >> shift & 0x3fff) * 16; };
  const u32 start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
  const u32 width = mode ? 256 >> mode : 16, per_chunk = 16 / size_of(format);
  const auto at = [&](u32 offset) { return swizzled(start + offset, width); };
  if (!transposed) {
    for (int i = 0; i < extent; ++i)
      for (u32 chunk = 0; chunk < 2; ++chunk)
        visit(at(i / 8 * stride + i % 8 * width + chunk * (mode ? 16 : leading)), i, chunk * per_chunk);
    return;
  }
  const u32 next_panel = mode ? leading : stride, next_eight = mode ? stride : leading;
  for (u32 k = 0; k < 2 * per_chunk; ++k)
    for (u32 byte = 0; byte < extent * 16 / per_chunk; byte += 16) {
      const u32 offset = byte / width * next_panel + byte % width + k / 8 * next_eight + k % 8 * width;
      visit(at(offset), byte / 16 * per_chunk, k);
    }
}

// Any thread may be the first to start reading, so a write must come before them all.
Knowledge common_knowledge(const Warpgroup &group) {
  Knowledge common;
  for (Past Knowledge::*part : {&Knowledge::happened, &Knowledge::fenced}) {
    const Clock *last = (group.threads[0].knows.*part).common.get();
    Clock clock = *last;
    for (const Thread &thread : group.threads)
      if (const Clock *next = (thread.knows.*part).common.get(); next != last) clock.intersect(*(last = next));
    (common.*part).common = std::make_shared<Clock>(std::move(clock));
  }
  return common;
}

void record_operands(Thread &thread, const Warpgroup &group, const Wgmma &it) {
  Block &block = *thread.block;
  const Knowledge knows = common_knowledge(group);
  const Access access{thread.open_group(wgmma_unit), thread.line, thread.id, Action::wgmma};
  const auto record = [&](u32 offset, int, int) {
    block.races.record(access, knows, block.locate(block.shared + offset, 16, 16, "a WGMMA"), 16);
  };
  if ((it.a | it.b) >> 49 & 7)
    fail("invalid instruction", "a WGMMA's descriptor has a base offset, which is not simulated",
         "align the tile to eight of its swizzled rows");
  if (!it.a_words[0]) for_each_chunk(it.a, 64, it.shape.formats.a, it.shape.transposed_a, record);
  for_each_chunk(it.b, it.shape.n, it.shape.formats.b, it.shape.transposed_b, record);
}

void execute(const char *shared, const Wgmma &it) {
  const auto [n, formats, transposed_a, transposed_b] = it.shape;
  Rows a[4];
  float b[depth_bytes * 256];
  if (it.a_words[0])
    for (int i = 0; i < 128; ++i) a[i / 32].decode_lane(formats.a, i % 32, it.a_words[i]);
  else
    for_each_chunk(it.a, 64, formats.a, transposed_a, [&](u32 offset, int row, int k) {
      decode(formats.a, shared + offset, 16, &a[row / 16].at[row % 16][k], transposed_a ? depth_bytes : 1);
    });
  for_each_chunk(it.b, n, formats.b, transposed_b, [&](u32 offset, int column, int k) {
    decode(formats.b, shared + offset, 16, &b[k * n + column], transposed_b ? 1 : n);
  });
  for (int warp = 0; warp < 4; ++warp) multiply(formats, a[warp], b, n, &it.c[32 * warp], it.accumulate);
}

void occupy(Thread &thread, const void *pointer, size_t bytes, bool accumulator) {
  const char *begin = static_cast<const char *>(pointer);
  const BusyRegisters busy{begin, begin + bytes, accumulator, thread.open_group(wgmma_unit).time, thread.line};
  for (BusyRegisters &earlier : thread.busy_registers)
    if (earlier.begin == busy.begin && earlier.end == busy.end && earlier.accumulator == accumulator)
      return void(earlier = busy);  // WGMMAs of one shape may follow each other on one accumulator
  touch_registers(thread, pointer, bytes, accumulator);
  thread.busy_registers.push_back(busy);
}

}  // namespace

void check_busy_registers(const Thread &thread, const void *pointer, size_t bytes, bool writes) {
  const char *begin = static_cast<const char *>(pointer);
  for (const BusyRegisters &busy : thread.busy_registers)
    if (begin < busy.end && busy.begin < begin + bytes && (writes || busy.accumulator))
      fail("missing wait",
           text("thread ", thread.index, writes ? " writes " : " reads ",
                busy.accumulator ? "the accumulator" : "a register operand", " of a WGMMA, started at ",
                line_mark(busy.line), ", that may still be running"),
           "commit the WGMMA and wait for its group first");
}

void wgmma(WgmmaShape shape, void *c, const u32 *a_words, u64 a, u64 b, bool accumulate) {
  Thread &thread = *running;
  if (a_words) occupy(thread, a_words, 16, false);
  occupy(thread, c, shape.n / 2 * size_of(shape.formats.c), true);
  struct Operands {
    void *c;
    const u32 *a_words;
    std::tuple<int, u64, u64, bool, u32> uniform;
  } mine{c, a_words, {shape.n, a, b, accumulate, thread.committed[wgmma_unit]}};
  meet_warpgroup(thread, "a WGMMA", &mine, [&](Warpgroup &group) {
    Wgmma &it = group.wgmmas.emplace_back(Wgmma{shape, a, b, accumulate, thread.open_group(wgmma_unit).time});
    for (int i = 0; i < 128; ++i) {
      const Operands &other = operands_of<Operands>(group.threads[i]);
      if (other.uniform != mine.uniform)
        fail("invalid instruction",
             text("threads ", group.threads[i].index, " and ", thread.index, " issue different WGMMAs"),
             "a warpgroup's threads must agree on the shape, the descriptors and the commits so far");
      it.c[i] = other.c, it.a_words[i] = other.a_words;
    }
    record_operands(thread, group, it);
  });
}

void wgmma_commit() { ++running->committed[wgmma_unit]; }

void wgmma_wait(int pending) {
  Thread &thread = *running;
  const u32 finished = thread.await_groups(wgmma_unit, pending);
  std::deque<Wgmma> &queue = thread.block->warpgroups[thread.index / 128].wgmmas;
  for (; !queue.empty() && queue.front().group <= finished; queue.pop_front())
    execute(thread.block->shared, queue.front());
  std::erase_if(thread.busy_registers, [&](const BusyRegisters &busy) { return busy.group <= finished; });
}

}  // namespace tl::sim
