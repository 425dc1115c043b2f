// Brings dense K and V to 8 bits, in the tiles that prefill_stream.cuh describes.
//
// The first launch finds, for chunks of each head's keys, the sums of K and the amax of V, from
// which triton/centres.py picks K's centres. In the second, a block takes one tile of K or of V. K
// is centred and rotated, and has a scale for each tile; V has one for each channel. Keys that no
// query sees become zeros, and count for nothing. So do numbers that are not finite, whose codes
// are NaN. If SCALES_MASKED_KEYS, a second copy of K has a scale for each key.
//
// Constants: Model, KV_HEADS, DIM, V_DIM, V_PADDED, CENTRES, HAS_GROUPS, SCALES_MASKED_KEYS,
// STEADY_RANGE, MOST_CHUNKS, FINDS_STATISTICS, and those of hadamard.cuh.

#include "common/cuda/hadamard.cuh"
#include "common/cuda/hopper.cuh"

struct Params {
  const Model* k;
  const Model* v;
  const int* span;
  const u8* key_mask;
  float* statistics;
  const float* centres;
  const int* groups;
  u8* k_codes;
  u8* v_codes;
  float* k_scales;
  float* v_scales;
  u8* masked_codes;
  float* masked_scales;
  u32* item_counter;
  i64 k_strides[3], v_strides[3], span_strides[2], key_mask_stride, groups_stride;
  int key_limit, chunks, tiles, mean_step, slots;
};

constexpr int KEYS = 128, THREADS = 256, WARPS = THREADS / 32;
// Few, so that all loads start at once, and no register spills.
constexpr int BLOCKS = PADDED + V_PADDED > 256 ? 1 : SCALES_MASKED_KEYS ? 2 : 3;
constexpr int AMAX_AT = PADDED, COUNT_AT = PADDED + V_PADDED, STATISTICS = COUNT_AT + 1;

// K or V of one head.
struct Head {
  const Model* rows;
  const u8* key_mask;
  float* statistics;
  i64 stride;
  int first, end;

  INLINE Head(const Params& p, i64 flat_head, const Model* tensor, const i64 (&strides)[3]) {
    const i64 batch = flat_head / KV_HEADS;
    rows = tensor + batch * strides[0] + flat_head % KV_HEADS * strides[1], stride = strides[2];
    key_mask = p.key_mask ? p.key_mask + batch * p.key_mask_stride : nullptr;
    statistics = p.statistics + flat_head * p.chunks * STATISTICS;
    first = 0, end = p.key_limit;
    if (p.span) {
      const int* pair = p.span + batch * p.span_strides[0];
      first = min(max(pair[0], 0), end), end = min(pair[p.span_strides[1]], end);
    }
  }

  // Only for a head with no span and no mask, unless the step is 1.
  INLINE Head at_steps(int step) const {
    Head some = *this;
    some.stride *= step, some.end = (end + step - 1) / step;
    return some;
  }

  // A bit for each of the keys key + STEP * i that some query sees.
  template <int COUNT, int STEP> INLINE u32 used(int key) const {
    const auto before = [&](int limit) {
      return int(u32(max(limit, key) - key + STEP - 1) / STEP);
    };
    u32 bits = bits_between(before(first), min(before(end), COUNT));
    if (!key_mask) return bits;
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      if (bits >> i & 1 && !key_mask[key + STEP * i]) bits ^= 1 << i;
    }
    return bits;
  }

  // Of the same keys, with zeros for those whose bit is not `wanted`.
  template <int STEP, int COUNT, int WORDS>
  INLINE void load(Vector<u32, WORDS> (&to)[COUNT], u32 wanted, int key, int channel) const {
    const u8* from = (const u8*)(rows + key * stride + channel);
    UNROLL
    for (int i = 0; i < COUNT; i++, from += STEP * stride * sizeof(Model)) {
      asm("" : "+l"(from));  // or each address is multiplied out anew
      __builtin_assume(__isGlobal(from));
      to[i] = wanted >> i & 1 ? *(const Vector<u32, WORDS>*)from : Vector<u32, WORDS>{};
    }
  }

  template <class Combine> INLINE float over_chunks(int chunks, int at, Combine combine) const {
    float all = 0.0f;
    UNROLL
    for (int i = 0; i < MOST_CHUNKS; i++) {
      all = combine(all, i < chunks ? statistics[i * STATISTICS + at] : 0.0f);
    }
    return all;
  }
};

INLINE float finite_or_zero(float x) { return fabsf(x) < INFINITY ? x : 0.0f; }
// A cast would saturate an infinity into a plausible number.
INLINE float finite_or_nan(float x) { return fmaf(x, 0.0f, x); }

// Rounds up to 8 times a power of 16, as numerics.py explains.
INLINE float steadied(float scale) {
  return __uint_as_float((__float_as_uint(scale) + 0x00FFFFFF & 0x7E000000) + 0x01000000);
}

template <bool IS_V> INLINE void find_statistics(const Head& head, int chunk, int chunks) {
  constexpr int WIDTH = IS_V ? V_PADDED : PADDED, LANES = WIDTH / 8, ROWS = THREADS / LANES;
  const auto combine = [](float a, float b) { return IS_V ? fmaxf(a, fabsf(b)) : a + b; };
  const int channel = threadIdx.x % LANES * 8, row = threadIdx.x / LANES;
  __shared__ Vector<float, 8> partial[ROWS][LANES];
  __shared__ int counts[ROWS];
  Vector<float, 8> own = {};
  int count = 0;
  for (int key = head.first + chunk * 8 * ROWS + row; key < head.end; key += chunks * 8 * ROWS) {
    const u32 used = head.used<8, ROWS>(key);
    count += __popc(used);
    Vector<u32, 4> words[8];
    head.load<ROWS>(words, channel < (IS_V ? V_DIM : DIM) ? used : 0, key, channel);
    UNROLL
    for (int i = 0; i < 32; i++) {
      const float2 pair = unpack2<Model>(words[i / 4].at[i % 4]);
      own.at[i % 4 * 2] = combine(own.at[i % 4 * 2], finite_or_zero(pair.x));
      own.at[i % 4 * 2 + 1] = combine(own.at[i % 4 * 2 + 1], finite_or_zero(pair.y));
    }
  }
  partial[row][channel / 8] = own;
  if (channel == 0) counts[row] = count;
  __syncthreads();
  if (threadIdx.x >= WIDTH) return;
  float all = 0.0f;
  count = 0;
  UNROLL
  for (int i = 0; i < ROWS; i++) {
    all = combine(all, partial[i][threadIdx.x / 8].at[threadIdx.x % 8]), count += counts[i];
  }
  float* statistics = head.statistics + chunk * STATISTICS;
  statistics[(IS_V ? AMAX_AT : 0) + threadIdx.x] = all;
  if (!IS_V && threadIdx.x == 0) statistics[COUNT_AT] = count;
}

INLINE void quantize_keys(const Params& p, const Head& head, i64 flat_head, int first_key,
                          i64 flat_tile) {
  constexpr int PARTS = KEYS / WARPS / PART_ROWS;
  const int first_row = threadIdx.x / 32 * (KEYS / WARPS);
  Vector<u32, 4> halves[2][PARTS];
  u32 used[2], groups[2][PARTS] = {};
  UNROLL
  for (int half = 0; half < 2; half++) {
    const int key = first_key + first_row + loaded_at(half) / PADDED;
    const int channel = loaded_at(half) % PADDED;
    used[half] = channel < DIM ? head.used<PARTS, PART_ROWS>(key) : 0;
    head.load<PART_ROWS>(halves[half], used[half], key, channel);
    UNROLL
    for (int i = 0; i < PARTS; i++) {
      if (HAS_GROUPS && used[half] >> i & 1) {
        groups[half][i] = p.groups[flat_head / KV_HEADS * p.groups_stride + key + PART_ROWS * i];
      }
    }
  }
  wait_for_earlier_kernels();
  UNROLL
  for (int half = 0; half < 2; half++) {
    const float* centres = p.centres + flat_head * p.slots * PADDED + loaded_at(half) % PADDED;
    Vector<float, 8> centre = {};
    UNROLL
    for (int i = 0; i < PARTS; i++) {
      if (CENTRES && (i == 0 || groups[half][i] != groups[half][i - 1])) {
        centre = *(const Vector<float, 8>*)(centres + groups[half][i] * PADDED);
      }
      UNROLL
      for (int j = 0; j < 4; j++) {
        u32& word = halves[half][i].at[j];
        const float2 pair = unpack2<Model>(word);
        // Less its centre, an fp16 number may no longer fit fp16.
        word = pack2<bf16>(pair.x - centre.at[2 * j], pair.y - centre.at[2 * j + 1]);
        if (!(used[half] >> i & 1)) word = 0;
      }
    }
  }

  const auto row_of = [&](int i) { return first_row + PART_ROWS * i + rotated_at() / PADDED; };
  const auto scale_for = [](float amax) {
    return max_nan(amax * (ROTATION_UNIT / LARGEST_CODE), 0x1p-126f);
  };
  float x[PARTS][16], amax = 0.0f, least = INFINITY;  // of the keys' amax
  const auto store_part = [&](u8* codes, int i, float inverse) {
    const u32 offset = swizzled<PADDED, KEYS>(row_of(i), rotated_at() % PADDED / 16);
    *(Vector<u32, 4>*)(codes + flat_tile * (KEYS * PADDED) + offset) = sixteen_codes(x[i], inverse);
  };
  UNROLL
  for (int i = 0; i < PARTS; i++) {
    rotate<bf16>({halves[0][i], halves[1][i]}, x[i]);
    float own = 0.0f;
    UNROLL
    for (float& value : x[i]) {
      value = finite_or_nan(value);
      // INT8 has no NaN, so the scale carries it.
      own = same<Code, s8> ? max_nan(own, fabsf(value)) : fmaxf(own, fabsf(value));
    }
    amax = max_nan(amax, own);
    if (STEADY_RANGE) least = fminf(least, across_rotated_row(own, Max()));
    if constexpr (SCALES_MASKED_KEYS) {
      const float scale = scale_for(across_rotated_row(own, MaxNan()));
      if (rotated_at() % PADDED == 0) p.masked_scales[flat_tile * KEYS + row_of(i)] = scale;
      store_part(p.masked_codes, i, ROTATION_UNIT / scale);
    }
  }
  __shared__ float2 ranges[WARPS];
  amax = across_lanes<1, 32>(amax, MaxNan());
  if (STEADY_RANGE) least = __uint_as_float(__reduce_min_sync(ALL_LANES, __float_as_uint(least)));
  if (threadIdx.x % 32 == 0) ranges[threadIdx.x / 32] = {least, amax};
  __syncthreads();
  UNROLL
  for (float2 other : ranges) least = fminf(least, other.x), amax = max_nan(amax, other.y);
  const bool is_steady = STEADY_RANGE && least * STEADY_RANGE >= amax;
  const float scale = is_steady ? steadied(scale_for(amax)) : scale_for(amax);
  if (threadIdx.x == 0) p.k_scales[flat_tile] = scale;
  const float inverse = ROTATION_UNIT / scale;
  UNROLL
  for (int i = 0; i < PARTS; i++) store_part(p.k_codes, i, inverse);
}

// A thread transposes 16 keys of CHANNELS channels.
INLINE void quantize_values(const Params& p, const Head& head, int first_key, i64 flat_tile,
                            float* scales) {
  constexpr int CHANNELS = V_PADDED / 32;
  const int chunk = threadIdx.x / 32, first_channel = threadIdx.x % 32 * CHANNELS;
  const u32 used = first_channel < V_DIM ? head.used<16, 1>(first_key + 16 * chunk) : 0;
  Vector<u32, CHANNELS / 2> keys[16];
  head.load<1>(keys, used, first_key + 16 * chunk, first_channel);
  wait_for_earlier_kernels();
  __shared__ float inverses[V_PADDED];
  if (threadIdx.x < V_PADDED) {
    const float amax = head.over_chunks(p.chunks, AMAX_AT + threadIdx.x, Max());
    const float scale = fmaxf(amax * (1 / 448.0f), 0x1p-126f);
    if (first_key == 0) scales[threadIdx.x] = scale;
    inverses[threadIdx.x] = 1.0f / scale;
  }
  __syncthreads();
  __shared__ uint4 tile[V_PADDED * KEYS / 16];
  UNROLL
  for (int i = 0; i < CHANNELS; i++) {
    const int channel = first_channel + i;
    const auto value = [&](int key) {
      const float2 pair = unpack2<Model>(keys[key].at[i / 2]);
      return finite_or_nan(i % 2 ? pair.y : pair.x) * inverses[channel];
    };
    const auto word = [&](int t) {
      return pack4_fp8<e4m3>(value(2 * t), value(2 * t + 1), value(2 * t + 8), value(2 * t + 9));
    };
    const int row = channel / 16 * 16 + channel % 2 * 8 + channel % 16 / 2;
    tile[swizzled<KEYS, V_PADDED>(row, chunk) / 16] = {word(0), word(1), word(2), word(3)};
  }
  __syncthreads();
  uint4* target = (uint4*)(p.v_codes + flat_tile * sizeof(tile));
  UNROLL
  for (int i = 0; i < V_PADDED * KEYS / 16; i += THREADS) {
    target[i + threadIdx.x] = tile[i + threadIdx.x];
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void tiles_kernel(
    const __grid_constant__ Params p) {
  // The first launch lets later ones start only after this wait. So they may load K, V and the
  // masks at once, and wait only for the statistics and the centres.
  if (FINDS_STATISTICS) wait_for_earlier_kernels();
  const bool is_v = blockIdx.x % 2;
  const u32 per_head = FINDS_STATISTICS ? p.chunks : p.tiles;
  // The second launch starts where the first ended, which is still in the L2 cache.
  const u32 flat = (FINDS_STATISTICS ? blockIdx.x : gridDim.x - 1 - blockIdx.x) / 2;
  const i64 flat_head = flat / per_head;
  const int index = flat % per_head;
  const Head head(p, flat_head, is_v ? p.v : p.k, is_v ? p.v_strides : p.k_strides);
  if constexpr (FINDS_STATISTICS) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *p.item_counter = 0;
    if (is_v) find_statistics<true>(head, index, p.chunks);
    else if (CENTRES) find_statistics<false>(head.at_steps(p.mean_step), index, p.chunks);
  } else {
    // Attention reads no tile outside the span. The first tile also writes V's scales.
    if (index > 0 && (index * KEYS >= head.end || (index + 1) * KEYS <= head.first)) return;
    if (is_v) quantize_values(p, head, index * KEYS, flat, p.v_scales + flat_head * V_PADDED);
    else quantize_keys(p, head, flat_head, index * KEYS, flat);
  }
}
