// Scalars: their types, conversions, arithmetic, maths and atomics.
// The common headers work on any chip. The bottom layer fills their gaps, and overrides them with its instructions.
#pragma once

#include "formats.h"
#include "conversions.h"
#include "arithmetic.h"

#ifdef TL_SIMULATE
#include "../sim/numbers.h"
#include "../sim/math.h"
#else
#include "../cuda/numbers.h"
#include "../cuda/math.h"
#endif

#include "math.h"
#include "vectors.h"

namespace tl {

enum class Order { relaxed, acquire, release, acq_rel, seq_cst };

}  // namespace tl

#ifdef TL_SIMULATE
#include "../sim/atomics.h"
#else
#include "../cuda/atomics.h"
#endif
