// The bottom layer, which alone holds PTX. The simulator replaces this layer and nothing else.
#pragma once

#include "common/integers.h"

#ifdef TL_SIMULATE
#include "sim/threads.h"
#else
#include "cuda/threads.h"
#endif

#include "common/numbers.h"

#ifdef TL_SIMULATE
#include "sim/async.h"
#include "sim/grid.h"
#include "sim/matrix.h"
#include "sim/tma.h"
#else
#include "cuda/async.h"
#include "cuda/grid.h"
#include "cuda/matrix.h"
#include "cuda/tma.h"
#endif
