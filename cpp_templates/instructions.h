// The bottom layer, which alone holds PTX or AMD's builtins. The simulator replaces this layer and nothing else.
// A file for an AMD GPU defines TL_GFX first, as 0x942 for gfx942. One for sm_75 defines TL_TURING, and then uses
// no newer instruction on any GPU.
#pragma once

#include "common/integers.h"

#if defined(TL_SIMULATE)
#include "sim/threads.h"
#elif defined(TL_GFX)
#include "hip/threads.h"
#else
#include "cuda/threads.h"
#endif

#include "common/numbers.h"

#if defined(TL_SIMULATE) && defined(TL_GFX)
#include "sim/grid.h"
#include "sim/wave_matrix.h"
#elif defined(TL_SIMULATE)
#include "sim/async.h"
#include "sim/clocks.h"
#include "sim/grid.h"
#include "sim/matrix.h"
#include "sim/tma.h"
#include "sim/tmem.h"
#elif defined(TL_GFX)
#include "hip/grid.h"
#include "hip/matrix.h"
#else
#include "cuda/async.h"
#include "cuda/clocks.h"
#include "cuda/grid.h"
#include "cuda/matrix.h"
#include "cuda/tma.h"
#include "cuda/tmem.h"
#endif
