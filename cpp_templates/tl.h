// Everything that a generated kernel calls. No CUDA or standard header is included, so NVRTC compiles it too.
#pragma once

#include "instructions.h"

#include "common/memory.h"
#include "common/reduce.h"
#include "common/scan.h"
#include "common/tiles.h"
#include "cuda/warps.h"

#include "common/lanes.h"
#include "common/random.h"

#include "cuda/gemm_mma.h"
#include "cuda/gemm_wgmma.h"
