// Which stage of a ring a thread is at.
#pragma once

namespace tl {

template <int Stages> TL_INLINE void next_stage(int *slot, int *phase) {
  if (++*slot == Stages) *slot = 0, *phase ^= 1;
}

}  // namespace tl
