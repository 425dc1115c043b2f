// What the producers of a prefill block hand to its consumers, in shared memory.
//
// A block is persistent, and works through items of 128 query rows. One warpgroup produces: it
// brings each item's queries, and streams the key tiles that they see. Two warpgroups consume
// 64 rows each. A step of the stream holds a tile of K and the tile of V from the step before,
// because a consumer multiplies those two at the same time.
//
// V is transposed: a row is a channel, with the keys in the order of `mma_key_order`. In each 16
// channels the even ones come first, so that a thread ends with 4 neighbours. Eight rows of ones
// follow the channels, which makes the tensor cores add up the weights as well.
//
// Constants: PADDED, V_TILE, STAGES, ITEMS, STAGES_QUERIES, SCALES_MASKED_KEYS.
#pragma once

#include "common/cuda/hopper.cuh"

constexpr int ROWS = 128, KEYS = 128;
constexpr int PRODUCER_THREADS = 128, CONSUMER_WARPS = 8;

struct Item {
  float factor[ROWS];  // from a score of codes to a logit in log2 units, but for K's tile scale
  float sink[ROWS];
  int2 range[ROWS];  // the keys x <= j < y
  i64 out[ROWS];     // an offset into the output, or -1
  i64 mask[ROWS];    // an offset into a dense mask
  float v_scale[V_TILE];
  alignas(16) int channels;  // how many of V_TILE exist
  float* lse;                // of the first row
};

// Each producer warp may write one byte of a step's flags. Any of them can ask for a mask.
// With HALF_SCORES, a step without flags has the K scale of the step before.
enum StepFlags {
  STARTS_ITEM = 1,
  MASKED = 0x02020202,
  ENDS_STREAM = 4,
  IGNORES_RANGES = 8,
  NEW_SCALE = 16
};

struct alignas(16) Step {
  int flags;
  float k_scale;
  int first_key;
  alignas(16) u32 hidden[KEYS / 32];  // a bit for each key that no row sees
};

struct Stream {
  u8 q[2][ROWS * PADDED * (STAGES_QUERIES ? 2 : 1)];
  u8 k[STAGES][KEYS * PADDED];
  u8 v[STAGES][(V_TILE + 8) * KEYS];
  u32 bias_operands[64];  // for IntegerScores: 128 times 1.5 in e4m3, and 128 times 1
  Item item[ITEMS];
  Step step[STAGES];
  float key_scales[STAGES][SCALES_MASKED_KEYS ? KEYS : 2];  // for a masked step, if it has them
  Ring<ITEMS> items;
  Ring<STAGES> steps;
  // Consumers release an item once they hold the next one's queries, whose slot is then free too.
  // The first item's queries have no item before them, so this stands for it.
  Barrier holds_first_queries;

  // All threads call this, with the number of warps that write to each ring.
  INLINE void init(int item_writers, int step_writers) {
    if (threadIdx.x == 0) {
      items.init(item_writers, CONSUMER_WARPS);
      steps.init(step_writers, CONSUMER_WARPS);
      if (ITEMS > 2) holds_first_queries.init(CONSUMER_WARPS);
    }
    constexpr u32 ONES = 0x38383838, THREE_HALVES = 0x3C3C3C3C;
    for (int stage = 0; stage < STAGES && threadIdx.x < 2 * KEYS; stage++) {
      ((u32*)(v[stage] + V_TILE * KEYS))[threadIdx.x] = ONES;
    }
    if (threadIdx.x < 64) bias_operands[threadIdx.x] = threadIdx.x < 32 ? THREE_HALVES : ONES;
    fence_for_mma();
    __syncthreads();
  }
};

// The descriptors of an item's MMA operands. Making them anew would add 20 instructions to a step.
struct Operands {
  u64 q[PADDED / 32], k[PADDED / 32], v[KEYS / 32], bias[2];  // K and V of the first stage

  Operands() = default;
  INLINE Operands(const Stream& stream, u32 item, int warpgroup) {
    const u32 own_rows = shared_address(stream.q[item % 2]) + warpgroup * 64 * min(PADDED, 128);
    UNROLL
    for (int i = 0; i < PADDED / 32; i++) {
      q[i] = descriptor<PADDED, ROWS>(own_rows, 32 * i);
      k[i] = descriptor<PADDED, KEYS>(shared_address(stream.k), 32 * i);
    }
    UNROLL
    for (int i = 0; i < KEYS / 32; i++)
      v[i] = descriptor<KEYS, V_TILE>(shared_address(stream.v), 32 * i);
    UNROLL
    for (int i = 0; i < 2; i++)
      bias[i] = repeating_descriptor(shared_address(stream.bias_operands), i);
  }

  INLINE u64 keys(u32 stage, int channel) const {
    return moved<sizeof(Stream::k[0])>(k[channel / 32], stage);
  }
  INLINE u64 values(u32 stage, int key) const {
    return moved<sizeof(Stream::v[0])>(v[key / 32], stage);
  }
};
