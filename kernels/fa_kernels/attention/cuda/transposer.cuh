// Turns a tile of V, in shared memory, from a paged cache's layout into that of prefill_stream.cuh.
//
// Constants: DIM, and those of the headers.
#pragma once

#include "attention/cuda/prefill_stream.cuh"

constexpr int CHUNKS = DIM / 16;  // of 16 bytes, in a key

// Transposes a warp's 32 keys of V, 16 channels at a time, with several loads always under way.
// A transposing load gives a thread two channels of two keys, which two byte shuffles sort.
struct Transposer {
  static constexpr int AHEAD = 4;
  u32 source, words[AHEAD][4];

  INLINE explicit Transposer(const u8* raw) {
    source = shared_address(raw) + swizzled<DIM, KEYS>(threadIdx.x, 0);
    UNROLL
    for (int chunk = 0; chunk < AHEAD; chunk++) load(chunk);
  }

  INLINE void load(int chunk) { load_matrices<true>(words[chunk % AHEAD], source ^ 16 * chunk); }

  INLINE void finish(u8* tile) {
    const u32 target =
        shared_address(tile) + swizzled<KEYS, DIM>(threadIdx.x % 16, threadIdx.x / 16);
    UNROLL
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const u32(&x)[4] = words[chunk % AHEAD];
      const u32 sorted[4] = {__byte_perm(x[0], x[1], 0x6420), __byte_perm(x[0], x[1], 0x7531),
                             __byte_perm(x[2], x[3], 0x6420), __byte_perm(x[2], x[3], 0x7531)};
      if (chunk + AHEAD < CHUNKS) load(chunk + AHEAD);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       target + 16 * KEYS * chunk),
                   OPERANDS_4("r", sorted, 0)
                   : "memory");
    }
  }
};
