// A warp's matrix instructions: ldmatrix, stmatrix and mma.sync.
#include <cstring>

#include "meetings.h"
#include "products.h"

namespace tl::sim {
namespace {

// Lane 8m + r points at row r of matrix m. Lane 4r + j holds word j of that row, in its register m.
struct MatrixMove {
  u16 *row;
  u32 *words;
};

void touch_row(Thread &thread, const void *row, Action action, const char *what) {
  thread.block->record(thread, action, thread.block->locate(row, 16, 16, what), 16);
}

}  // namespace

void ldmatrix(u32 *to, const void *row, int count, bool transposed) {
  Thread &thread = *running;
  touch_registers(thread, to, 4 * count, true);
  if (thread.lane < 8 * count) touch_row(thread, row, Action::read, "an ldmatrix");
  MatrixMove mine{static_cast<u16 *>(const_cast<void *>(row)), to};
  meet_whole_warp(thread, "ldmatrix", &mine, [&](Warp &warp) {
    for (int m = 0; m < count; ++m) {
      u16 matrix[8][8];
      for (int r = 0; r < 8; ++r) std::memcpy(matrix[r], operands_of<MatrixMove>(warp.lanes[8 * m + r]).row, 16);
      const auto at = [&](int r, int column) -> u32 { return transposed ? matrix[column][r] : matrix[r][column]; };
      for (int lane = 0; lane < 32; ++lane)
        operands_of<MatrixMove>(warp.lanes[lane]).words[m] =
            at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  });
}

void stmatrix(void *row, const u32 *from) {
  Thread &thread = *running;
  touch_registers(thread, from, 16, false);
  thread.block->locate(row, 16, 16, "an stmatrix");
  MatrixMove mine{static_cast<u16 *>(row), const_cast<u32 *>(from)};
  meet_whole_warp(thread, "stmatrix", &mine, [](Warp &warp) {
    for (int lane = 0; lane < 32; ++lane) {
      u16 *to = operands_of<MatrixMove>(warp.lanes[lane]).row;
      touch_row(warp.lanes[lane], to, Action::write, "an stmatrix");
      for (int j = 0; j < 4; ++j)
        std::memcpy(to + 2 * j, operands_of<MatrixMove>(warp.lanes[lane % 8 * 4 + j]).words + lane / 8, 4);
    }
  });
}

void mma(Formats formats, void *c, const u32 *a, const u32 *b) {
  Thread &thread = *running;
  touch_registers(thread, c, 4 * size_of(formats.c), true);
  touch_registers(thread, a, 16, false);
  touch_registers(thread, b, 8, false);
  struct Operands {
    void *c;
    const u32 *a, *b;
  } mine{c, a, b};
  meet_whole_warp(thread, "mma.sync", &mine, [&](Warp &warp) {
    const int per_word = 4 / size_of(formats.b);
    Rows rows;
    float columns[depth_bytes][8];
    void *accumulators[32];
    for (int lane = 0; lane < 32; ++lane) {
      const Operands &it = operands_of<Operands>(warp.lanes[lane]);
      accumulators[lane] = it.c;
      rows.decode_lane(formats.a, lane, it.a);
      // B's two words lie in column lane / 4, 16 bytes of depth apart.
      for (int i = 0; i < 2; ++i) decode(formats.b, it.b + i, 4, &columns[(lane % 4 + 4 * i) * per_word][lane / 4], 8);
    }
    multiply(formats, rows, columns[0], 8, accumulators, true);
  });
}

}  // namespace tl::sim
