// Hands out the items of prefill.cu to whichever block is about to need one.
//
// Under padding or packed sequences, neighbouring items differ widely in length, and a fixed share
// would leave many blocks idle. A block's first item is its own index. The warp that produces its
// steps claims the others from a counter, and tells the warps that bring the queries.
#pragma once

#include "common/cuda/hopper.cuh"

// How many steps before an item's end the next one is claimed. It is just early enough for the
// queries to arrive, as earlier claims would make the blocks end further apart.
constexpr int CLAIM_LEAD = 4;

struct ItemQueue {
  Ring<2> ring;
  u32 claimed[2];

  // The item after the block's n-th, or at least `count` if none is left. Each item makes one
  // claim, so the last one turns the counter back to zero.
  INLINE u32 claim(u32 n, u32* counter, u32 count) {
    ring.wait_to_write(n);
    if (is_leader()) claimed[n % 2] = gridDim.x + atomicInc(counter, count - 1);
    ring.written(n);
    return uniform(claimed[n % 2]);
  }

  // The same item, for the other warps.
  INLINE u32 follow(u32 n) {
    ring.wait_to_read(n);
    const u32 item = uniform(claimed[n % 2]);
    ring.read(n);
    return item;
  }
};
