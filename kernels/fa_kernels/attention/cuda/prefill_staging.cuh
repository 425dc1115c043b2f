// Queries that reach a prefill block's consumers in 16 bits, and go to 8 bits there.
//
// Eight consumer warps with many registers do that far sooner than the producers could, which
// counts where items have few keys. A slot holds two panels, each laid out as the codes are, and a
// warp's codes take the place of its own rows in the first.
//
// Constants: Model, DIM, HALF_SCORES, and those of the headers.
#pragma once

#include "attention/cuda/prefill_queries.cuh"

INLINE u32 staged_at(u32 row, u32 chunk) {
  constexpr int CHUNKS = PADDED / 16;  // of 16 bytes, in a panel's row
  return chunk / CHUNKS * (ROWS * PADDED) + swizzled<PADDED, ROWS>(row, chunk % CHUNKS);
}

// Starts the copies, by one of THREADS threads. Later rows and channels are zeros.
template <int THREADS, class Query>
INLINE void stage_queries(u8* slot, u32 thread, int rows, Query query) {
  constexpr int CHUNKS = PADDED / 8;
  const u32 chunk = thread % CHUNKS;
  NO_UNROLL
  for (u32 row = thread / CHUNKS; row < ROWS; row += THREADS / CHUNKS) {
    const bool exists = row < rows && (DIM == PADDED || 8 * chunk < DIM);
    start_copy(slot + staged_at(row, chunk), query(row) + 8 * chunk, exists);
  }
}

// Quantizes a consumer warp's 16 rows. `row` is the first of the thread's two.
INLINE void quantize_staged(u8* slot, Item& item, int row, float factor) {
  constexpr int RUNS = PADDED / 16;
  // Through a shuffle, or all that follows from it would be kept in registers between items.
  const u32 thread = __shfl_xor_sync(ALL_LANES, (threadIdx.x - PRODUCER_THREADS) ^ 1, 1);
  const u32 named_row = thread / 32 * 16 + thread % 16, half = thread % 32 / 16;
  const auto at = [&](int run) {
    return shared_address(slot) + staged_at(named_row, 2 * run + half);
  };
  u32 operand[RUNS][4], codes[RUNS][2];
  UNROLL
  for (int run = 0; run < RUNS; run++) load_matrices<false>(operand[run], at(run));
  float x[2][4 * RUNS];
  rotate_operand<Model>(operand, thread % 32, x);
  UNROLL
  for (int r = 0; r < 2; r++) {
    const float scale =
        fitting_scale(across_lanes<1, 4>(over_magnitudes(x[r], MaxNan()), MaxNan()));
    const float inverse = inverse_of(scale, factor) * (1 / ROTATED_HEADROOM);
    UNROLL
    for (int run = 0; run < RUNS; run++) codes[run][r] = four_codes(x[r] + 4 * run, inverse);
    item.factor[row + 8 * r] = fabsf(factor * scale) * ROTATION_UNIT * ROTATED_HEADROOM;
  }
  UNROLL
  for (int run = 0; run < RUNS; run += 2) store_matrices(at(run / 2), &codes[0][0] + 2 * run);
  __syncwarp();
  if (!HALF_SCORES) {  // the warpgroup's MMAs read the slot itself
    fence_for_mma();
    asm volatile("bar.sync %0, 128;" ::"r"(2 + thread / 128) : "memory");
  }
}
