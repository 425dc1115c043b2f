// Decode over a paged e4m3 cache: where decode.cuh finds its keys.
//
// Constants: PAGE, and those of decode.cuh.

#include "attention/cuda/paging.cuh"

struct Params {
  const Model* q;
  const u8* k;
  const u8* v;
  const char* tables;
  const char* seq_lens;
  const float* q_scale;
  const float* k_scale;
  const float* v_scale;
  const float* sinks;
  const float* static_scale;
  float* partial_sums;
  float* partial_stats;
  int2* spans;  // null unless blocks are shared out by length
  Out* out;
  float* out_scales;
  i64 q_strides[2], cache_strides[3], table_strides[2], lens_stride, head_strides[4];
  int table_unit, lens_unit, pages, capacity, window, batch, splits, pieces;
  float scale, softcap;
};

INLINE int2 live_keys(const Params& p, int sequence) {
  const int length = sequence_length(p, sequence);
  return {max(length - p.window, 0), length};
}

using Lookup = i64;

INLINE Lookup look_up(const Params& p, int sequence, int key, int end) {
  return page_of(p, sequence, key, key < end);
}

// It lies within one page.
struct Chunk {
  int page, key, first, end;

  INLINE static Chunk at(const Params& p, Lookup page, int, int key, int2 live) {
    return {int(page), key, live.x - key, exists(p, page) ? live.y - key : 0};
  }
  INLINE bool has(int row) const { return row >= first && row < end; }
  INLINE i64 offset(const Params& p, int head) const {
    return page * p.cache_strides[0] + head * p.cache_strides[1] + u32(key) % PAGE * row_bytes(p);
  }
  INLINE static i64 row_bytes(const Params& p) { return p.cache_strides[2]; }
  INLINE uint2 scales(const Params&, int, int) const { return {}; }
};

enum ByHead { Q_SCALE, K_SCALE, V_SCALE, SINK };

INLINE float by_head(const Params& p, ByHead kind, int head, float absent) {
  const float* const values[] = {p.q_scale, p.k_scale, p.v_scale, p.sinks};
  return read_or(values[kind], head * p.head_strides[kind], absent);
}

INLINE const float* centre_row(const Params&, int, int, int) { return nullptr; }

constexpr bool FP8_CACHE = false;
#include "attention/cuda/decode.cuh"

extern "C" __global__ __launch_bounds__(32 * WARPS, BLOCKS) void paged_decode_kernel(
    const __grid_constant__ Params p) {
  decode(p);
}
