// Instructions that a warp or a warpgroup runs together. The last thread to arrive does the work of all.
// Meeting orders no memory accesses by itself.
#pragma once

#include <bit>

#include "block.h"

namespace tl::sim {

template <class Visit> void for_each_bit(u64 bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(std::countr_zero(bits));
}

template <class Operands> Operands &operands_of(const Thread &thread) {
  return *static_cast<Operands *>(thread.meeting.operands);
}

// Calls `work(warp, lanes)` once the live lanes of `mask` are all here. Instructions are told apart by address.
template <class Work> void meet_warp(Thread &thread, const Meeting &meeting, Work work) {
  Block &block = *thread.block;
  Warp &warp = block.warps[thread.warp];
  const LaneSet self = 1ull << thread.lane;
  if (!(meeting.mask & self))
    fail("invalid instruction",
         text("thread ", thread.index, " runs ", meeting.instruction, " with a mask that omits it"),
         "name in the mask every lane that runs the instruction");
  const auto absent = [&] {
    LaneSet lanes = meeting.mask & warp.live;
    for_each_bit(lanes & warp.meeting, [&](int lane) {
      const Meeting &other = warp.lanes[lane].meeting;
      if (other.instruction == meeting.instruction && other.mask == meeting.mask) lanes &= ~(1ull << lane);
    });
    return lanes;
  };
  thread.meeting = meeting;
  warp.meeting |= self;
  while (warp.meeting & self) {
    const LaneSet lanes = meeting.mask & warp.live;
    if (lanes & ~warp.meeting || absent()) {
      block.sleep(thread, "all of a warp's lanes must reach this line: move it out of the branch that parts them", [&] {
        return text(counted(std::popcount(absent()), "more lane"), " to reach ", meeting.instruction);
      });
    } else {
      work(warp, lanes);
      warp.meeting &= ~lanes;
      for_each_bit(lanes, [&](int lane) { block.wake(warp.lanes[lane]); });
    }
  }
}

template <class Work> void meet_whole_warp(Thread &thread, const char *instruction, void *operands, Work work) {
  const int size = thread.block->warp_size;
  meet_warp(thread, {instruction, first_lanes(size), operands}, [&](Warp &warp, LaneSet lanes) {
    if (lanes != first_lanes(size))
      fail("invalid instruction",
           text("warp ", thread.warp, " runs ", instruction, " with ", std::popcount(lanes), " of its ", size, " lanes"),
           "run it in whole warps, none of whose lanes has exited");
    work(warp);
  });
}

// Calls `work(warpgroup)` once all 128 threads are here.
template <class Work> void meet_warpgroup(Thread &thread, const char *instruction, void *operands, Work work) {
  constexpr const char *hint = "all 128 threads of a warpgroup must run this instruction together";
  Block &block = *thread.block;
  Warpgroup &group = block.warpgroups[thread.index / 128];
  if (group.arrived && group.instruction != instruction)
    fail("invalid instruction",
         text("thread ", thread.index, " runs ", instruction, " while its warpgroup is at ", group.instruction), hint);
  group.instruction = instruction;
  thread.meeting.operands = operands;
  if (++group.arrived < 128) {
    for (const u32 meeting = group.meetings; meeting == group.meetings;)
      block.sleep(thread, hint, [&] {
        return text(counted(128 - group.arrived, "more thread"), " of the warpgroup to reach ", instruction);
      });
    return;
  }
  work(group);
  group.arrived = 0;
  ++group.meetings;
  for (Thread &other : group.threads) block.wake(other);
}

}  // namespace tl::sim
