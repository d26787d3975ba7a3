// Everything that a generated kernel calls. No CUDA, HIP or standard header is included, so NVRTC and a bare clang
// compile it too.
#pragma once

#include "instructions.h"

#include "common/memory.h"
#include "common/reduce.h"

#include "common/lanes.h"
#include "common/random.h"
#include "common/scan.h"
#include "common/stages.h"

#ifdef TL_GFX
#include "hip/gemm.h"
#include "hip/waves.h"
#else
#include "cuda/gemm_extras.h"
#include "cuda/gemm_mma.h"
#include "cuda/gemm_tmem.h"
#include "cuda/gemm_wgmma.h"
#include "cuda/time_log.h"
#include "cuda/warps.h"
#endif
