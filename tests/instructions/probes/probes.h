// The device side of the probes.
#pragma once

using namespace tl;

// A kernel's array, which takes the type that its user asks for.
struct Pointer {
  void *address;
  template <class T> TL_INLINE operator T *() const { return static_cast<T *>(address); }
};

template <class T> TL_INLINE T *shared_array(int offset = 0) { return reinterpret_cast<T *>(shared_memory() + offset); }

// A scalar's bits, but one code for every NaN.
template <class T> TL_INLINE u64 code(T x) { return x != x ? ~0ull : reinterpret<BitsOf<T>>(x); }

// A block of 128 threads copies a multiple of 16 bytes.
TL_INLINE void copy_bytes(char *to, const char *from, int bytes) {
  for (int i = 16 * thread_index(); i < bytes; i += 16 * 128) move<16>(to + i, from + i);
}

#include "bulk_copies.h"
#include "grids.h"
#include "matrices.h"
#include "numbers.h"
#include "tensor_copies.h"
#include "threads.h"
