// Decode over the FP8 cache of kv_cache/fp8_cache.py. It tells decode.cuh where the keys are.
//
// Constants: SUMMARY_KEYS, and those of decode.cuh.

struct Params {
  const Model* q;
  const u8* k;  // these four are dense
  const u8* v;
  const u16* k_scales;
  const u16* v_scales;
  const float* centres;
  const int* bounds;
  const int* summary;  // of a mask, in the format of reference/mask.py
  const u8* key_mask;
  const float* static_scale;
  float* partial_sums;
  float* partial_stats;
  int2* spans;  // null unless blocks are shared out by length
  Out* out;
  float* out_scales;
  i64 q_strides[2], centre_strides[3], bounds_strides[2], summary_stride, key_mask_stride;
  int kv_len, end, batch, splits, pieces, prefetched_keys;
  float scale, softcap;
};

INLINE int2 live_keys(const Params& p, int sequence) {
  int2 live = {0, p.end};
  if (p.bounds) {
    const int* pair = p.bounds + sequence * p.bounds_strides[0];
    live = {max(pair[0], 0), min(pair[p.bounds_strides[1]], p.end)};
  }
  if (p.summary) {
    const int tiles = (p.kv_len + SUMMARY_KEYS - 1) / SUMMARY_KEYS;
    const int* listed = p.summary + sequence * p.summary_stride + 3 + tiles;
    const int count = listed[-1];
    live.x = max(live.x, listed[0] * SUMMARY_KEYS);
    live.y = count ? min(live.y, (listed[count - 1] + 1) * SUMMARY_KEYS) : 0;
  }
  return live.x < live.y ? live : int2{0, 0};
}

using Lookup = u32;  // whether the mask shows this lane's key

INLINE Lookup look_up(const Params& p, int sequence, int key, int end) {
  key += threadIdx.x % 16;
  return key >= end ? 0 : p.key_mask ? __ldg(p.key_mask + sequence * p.key_mask_stride + key) : 1;
}

struct Chunk {
  int sequence, key;
  u32 visible;

  INLINE static Chunk at(const Params&, Lookup shown, int sequence, int key, int2 live) {
    return {sequence, key, __ballot_sync(ALL_LANES, shown && key + threadIdx.x % 16 >= live.x)};
  }
  INLINE bool has(int row) const { return visible >> row & 1; }
  INLINE i64 index(const Params& p, int head) const {
    return (i64(sequence) * KV_HEADS + head) * p.kv_len + key;
  }
  INLINE i64 offset(const Params& p, int head) const { return index(p, head) * DIM; }
  INLINE static int row_bytes(const Params&) { return DIM; }
  // K's and V's, as the bits of a bf16. Nothing waits for them here.
  INLINE uint2 scales(const Params& p, int head, int row) const {
    const i64 at = index(p, head) + row;
    return has(row) ? uint2{__ldg(p.k_scales + at), __ldg(p.v_scales + at)} : uint2{};
  }
};

INLINE const float* centre_row(const Params& p, int sequence, int head, int index) {
  const i64(&strides)[3] = p.centre_strides;
  return p.centres + sequence * strides[0] + head * strides[1] + index * strides[2];
}

enum ByHead { Q_SCALE, K_SCALE, V_SCALE, SINK };

INLINE float by_head(const Params&, ByHead, int, float absent) { return absent; }

constexpr bool FP8_CACHE = true;
#include "attention/cuda/decode.cuh"

// A small cache is on its way to L2 while the kernels before this one end.
INLINE void prefetch_cache(const Params& p) {
  const int first = 32 * (blockIdx.x * blockDim.x + threadIdx.x);
  const int step = 32 * gridDim.x * blockDim.x;
  for (int at = first; at < p.prefetched_keys * DIM; at += step) {
    prefetch(p.k + at), prefetch(p.v + at);
    if (at < 2 * p.prefetched_keys) prefetch(p.k_scales + at / 2), prefetch(p.v_scales + at / 2);
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, BLOCKS) void fp8_cache_decode_kernel(
    const __grid_constant__ Params p) {
  prefetch_cache(p);
  decode(p);
}
