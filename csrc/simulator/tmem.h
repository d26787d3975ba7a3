// What the files on tensor memory share.
#pragma once

#include "block.h"

namespace tl::sim {

// The thread's view for a tcgen05 instruction: it sees others' work only as of its last fence.
Knowledge tmem_knowledge(const Thread &thread);

// The first of some neighbouring words of a lane, once they are known to be allocated and free of races.
u32 *touch_tmem(Block &block, const Access &access, const Knowledge &knows, u32 address, u32 count);

}  // namespace tl::sim
