// The kinds of tcgen05.mma.
#pragma once

namespace tl {

enum class MmaKind { f16, tf32, f8, i8, mxfp8, mxfp4, nvfp4 };

}  // namespace tl
