// Split-KV decode over an e4m3 cache, one query a sequence.
//
// A block takes up to ROWS query heads of one KV head, and one split of the live keys. Its warps
// take turns at steps of 16 * CHUNKS keys, and join their sums in shared memory at the end.
//
// The kernel is bound by reading, so K and V go straight from memory into registers, 16 bytes at
// a time, and each register is reloaded as soon as it has been used. Both products are computed
// transposed, K x Q^T and V^T x P^T, which makes the cache the large operand of each MMA and
// lets a thread's bytes stand for any channels. The MMAs run in fp16, which holds e4m3 exactly.
//
// A thread is (g, t) = (lane / 4, lane % 4). It holds query rows 2t and 2t + 1 of each 8, keys g
// and g + 8 of K, and keys 2t, 2t + 1, 2t + 8 and 2t + 9 of V.
//
// The including file says where the keys are: `live_keys` is their range, a `Chunk` is 16 of them,
// and its `Lookup` is loaded a round ahead. If FP8_CACHE, K is rotated, and each key has its scales
// and its choice among the centres of `centre_row`.
//
// Constants: Model, Out, KV_HEADS, GROUP, DIM, ROWS, CHUNKS, WARPS, BLOCKS, FP8_QUERY, SOFTCAP, and
// those of quant/cuda/steps.cuh.
#pragma once

#include "attention/cuda/shares.cuh"
#include "quant/cuda/steps.cuh"

constexpr int CENTRES = 3;  // as in kv_cache/fp8_cache.py
constexpr int OCTETS = ROWS / 8;
constexpr int LIVE_ROWS = GROUP < ROWS ? GROUP : ROWS;
constexpr int ROW_TILES = (GROUP + ROWS - 1) / ROWS;
constexpr int K_WORDS = DIM / 16;  // a thread's share of one key
constexpr int V_WORDS = DIM / 32;
constexpr int V_RUN = V_WORDS < 4 ? V_WORDS : 4;  // words in one load
// Weights are 2^15 too large, or fp16 would flush a long, flat tail behind one strong key.
constexpr float LIFT = 15.0f;

// Zeros unless `wanted`: a key that is not live may hold NaN, or lie outside the cache.
template <int WORDS> INLINE void load(u32* words, const u8* source, bool wanted) {
  UNROLL
  for (int i = 0; i < WORDS; i++) words[i] = 0;
  if constexpr (WORDS == 4) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
        " @p ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
        : "l"(source), "r"(int(wanted)));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %3, 0;"
        " @p ld.global.nc.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2]; }"
        : "+r"(words[0]), "+r"(words[1])
        : "l"(source), "r"(int(wanted)));
  }
}

INLINE u32 transposed(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

INLINE u32 low_pair(u32 word) { return e4m3x2_to_f16x2(u16(word)); }
INLINE u32 high_pair(u32 word) { return e4m3x2_to_f16x2(u16(word >> 16)); }

// The Hadamard rotation, in blocks of up to 128. Bits 4 and 5 of a channel lie across lanes.
INLINE void rotate(float2 (&pairs)[2 * K_WORDS]) {
  float (&x)[4 * K_WORDS] = (float (&)[4 * K_WORDS]) pairs;
  UNROLL
  for (int bit = 1; bit < (DIM == 64 ? 16 : 32); bit *= 2) {
    UNROLL
    for (int i = 0; i < 4 * K_WORDS; i++) {
      if (i & bit) continue;
      const float other = x[i + bit];
      x[i + bit] = x[i] - other;
      x[i] += other;
    }
  }
  UNROLL
  for (float& value : x) {
    UNROLL
    for (int lane = 1; lane < 4; lane *= 2) {
      value = __shfl_xor_sync(ALL_LANES, value, lane) + (threadIdx.x & lane ? -value : value);
    }
    value *= DIM == 64 ? 0.125f : 0.08838834764831845f;
  }
}

// Loads this thread's part of a query as fp16, in the order of K's bytes. Returns its scale.
INLINE float load_query(const Params& p, int sequence, int head, bool valid,
                        u32 (&q)[2 * K_WORDS]) {
  const Model* row = p.q + sequence * p.q_strides[0] + head * p.q_strides[1];
  float2 pairs[2 * K_WORDS];
  float amax = 0.0f;
  UNROLL
  for (int i = 0; i < K_WORDS / 2; i++) {
    Vector<u32, 4> raw = {};
    if (valid) raw = *(const Vector<u32, 4>*)(row + i / 2 * 64 + threadIdx.x % 4 * 16 + i % 2 * 8);
    UNROLL
    for (int j = 0; j < 4; j++) pairs[4 * i + j] = unpack2<Model>(raw.at[j]);
  }
  if (FP8_CACHE) rotate(pairs);
  UNROLL
  for (const float2& pair : pairs) amax = max_nan(amax, max_nan(fabsf(pair.x), fabsf(pair.y)));
  float scale = max_nan(across_lanes<1, 4>(amax, MaxNan()) / 448.0f, 0x1p-126f);
  if (FP8_QUERY && valid) scale = by_head(p, Q_SCALE, head, scale);
  if (!FP8_QUERY) scale = __uint_as_float(__float_as_uint(scale) & 0xFF800000u);  // no rounding
  const float inverse = 1.0f / scale;
  UNROLL
  for (int i = 0; i < 2 * K_WORDS; i++) {
    const float x = pairs[i].x * inverse, y = pairs[i].y * inverse;
    q[i] = FP8_QUERY ? e4m3x2_to_f16x2(pack2_fp8<e4m3>(x, y)) : pack2<f16>(x, y);
  }
  return scale;
}

// What each choice of a centre adds to each row's logits, in log2 units.
using Shifts = float[1 + CENTRES][ROWS];

// A thread's channels of each centre. They are loaded first, while the query is on its way.
struct Centres {
  static constexpr int N = DIM / 32;
  Vector<float, N> parts[CENTRES] = {};

  INLINE Centres(const Params& p, int sequence, int kv_head) {
    if (!FP8_CACHE || threadIdx.x / 32 >= LIVE_ROWS) return;
    UNROLL
    for (int c = 0; c < CENTRES; c++) {
      parts[c] = ((const Vector<float, N>*)centre_row(p, sequence, kv_head, c))[threadIdx.x % 32];
    }
  }
};

INLINE void find_shifts(const Params& p, Shifts& shifts, const Centres& centres, int sequence,
                        int kv_head, int first_row) {
  constexpr int N = Centres::N;
  for (int row = threadIdx.x / 32; row < ROWS; row += WARPS) {
    if (first_row + row >= GROUP) {
      shifts[threadIdx.x % (1 + CENTRES)][row] = 0.0f;
      continue;
    }
    const int head = kv_head * GROUP + first_row + row;
    const Model* query = p.q + sequence * p.q_strides[0] + head * p.q_strides[1];
    const auto q = ((const Vector<Model, N>*)query)[threadIdx.x % 32];
    shifts[0][row] = 0.0f;
    UNROLL
    for (int c = 0; c < CENTRES; c++) {
      float sum = 0.0f;
      UNROLL
      for (int i = 0; i < N; i++) sum += to_float(q.at[i]) * centres.parts[c].at[i];
      shifts[1 + c][row] = across_lanes<1, 32>(sum, Sum()) * p.scale * LOG2E;
    }
  }
  __syncthreads();
}

struct Joined {
  float sums[WARPS][LIVE_ROWS][DIM + 4];
  float2 stats[WARPS][LIVE_ROWS];  // maximum and total
};

// One warp adds up a row, and stores it as a partial sum or as the finished output.
INLINE void finish_row(const Params& p, const Joined& joined, int row, int head,
                       const Share& share) {
  constexpr int N = DIM / 32, HEADS = KV_HEADS * GROUP;
  const int channel = threadIdx.x % 32 * N;
  const float sink = share.split ? -INFINITY : by_head(p, SINK, head, -INFINITY) * LOG2E;
  const float v_scale = by_head(p, V_SCALE, head / GROUP, 1.0f);
  float top = sink;
  UNROLL
  for (int w = 0; w < WARPS; w++) top = fmaxf(top, joined.stats[w][row].x);
  const float base = top == -INFINITY ? 0.0f : top;
  float total = fast_exp2(sink - base + LIFT);
  Vector<float, N> sum = {};
  UNROLL
  for (int w = 0; w < WARPS; w++) {
    const float weight = fast_exp2(joined.stats[w][row].x - base);
    const auto part = *(const Vector<float, N>*)&joined.sums[w][row][channel];
    total += weight * joined.stats[w][row].y;
    UNROLL
    for (int i = 0; i < N; i++) sum.at[i] += weight * v_scale * part.at[i];
  }
  if (p.splits > 1 || share.splits > 1) {
    const i64 slot = i64(share.first_piece) * HEADS + head * share.splits + share.split;
    *(Vector<float, N>*)(p.partial_sums + slot * DIM + channel) = sum;
    if (channel == 0) ((float2*)p.partial_stats)[slot] = {top, total};
    return;
  }
  const float inverse = 1.0f / total;
  UNROLL
  for (float& x : sum.at) x = total == 0.0f ? 0.0f : saturated<Model>(x * inverse);
  const i64 offset = (i64(share.sequence) * HEADS + head) * DIM + channel;
  if constexpr (QUANT) {
    const float scale =
        quantize_output<QUANT_GROUP / N>(sum.at, QUANT_STATIC ? *p.static_scale : 0.0f);
    if (!QUANT_STATIC && channel % QUANT_GROUP == 0) p.out_scales[offset / QUANT_GROUP] = scale;
  }
  store<N>(p.out + offset, sum.at);
}

INLINE void decode(const Params& p) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.x % ROW_TILES * ROWS;
  const int kv_head = blockIdx.x / ROW_TILES % KV_HEADS;
  const int piece = blockIdx.x / (ROW_TILES * KV_HEADS);

  wait_for_earlier_kernels();
  const bool by_length = !FP8_CACHE && p.spans;
  const Share share = by_length ? share_by_length(p, piece) : even_share(p, piece);
  const int sequence = share.sequence, split = share.split, splits = share.splits;
  if (by_length && sequence >= p.batch) return;
  if (by_length && split + kv_head + first_row + threadIdx.x == 0) {
    p.spans[sequence] = {share.first_piece, splits};
  }
  const Centres centres(p, sequence, kv_head);

  // This block's keys, in whole steps from the chunk that holds the first live one.
  constexpr int STEP = 16 * CHUNKS, ROUND = STEP * WARPS;
  const auto [first, length] = live_keys(p, sequence);
  const int steps = (length - (first & ~15) + STEP - 1) / STEP;
  const int start = (first & ~15) + steps * split / splits * STEP;
  const int end = min((first & ~15) + steps * (split + 1) / splits * STEP, length);
  const int2 own = {first, end};

  Lookup ahead[CHUNKS];
  Chunk chunks[CHUNKS];
  uint2 key_scales[CHUNKS][2];
  u32 k[CHUNKS][2][K_WORDS], v[CHUNKS][4][V_WORDS];
  const auto look_ahead = [&](int key) {
    UNROLL
    for (int c = 0; c < CHUNKS; c++, key += 16) ahead[c] = look_up(p, sequence, key, end);
  };
  const auto load_keys = [&](int key) {
    UNROLL
    for (int c = 0; c < CHUNKS; c++, key += 16) {
      chunks[c] = Chunk::at(p, ahead[c], sequence, key, own);
      const u8* row = p.k + chunks[c].offset(p, kv_head) + 16 * t;
      UNROLL
      for (int r = 0; r < 2; r++) {
        key_scales[c][r] = chunks[c].scales(p, kv_head, g + 8 * r);
        UNROLL
        for (int w = 0; w < K_WORDS; w += 4) {
          load<4>(&k[c][r][w], row + (g + 8 * r) * Chunk::row_bytes(p) + 16 * w,
                  chunks[c].has(g + 8 * r));
        }
      }
    }
  };
  const auto load_values = [&] {
    UNROLL
    for (int c = 0; c < CHUNKS; c++) {
      const u8* row = p.v + chunks[c].offset(p, kv_head);
      UNROLL
      for (int r = 0; r < 4; r++) {
        const int key = 2 * t + r % 2 + r / 2 * 8;
        UNROLL
        for (int w = 0; w < V_WORDS; w += V_RUN) {
          const u8* source = row + key * Chunk::row_bytes(p) + 4 * V_RUN * g + 32 * w;
          load<V_RUN>(&v[c][r][w], source, chunks[c].has(key));
        }
      }
    }
  };

  int key = start + warp * STEP;
  look_ahead(key);
  u32 q[OCTETS][2 * K_WORDS];
  float factor[OCTETS][2], top[OCTETS][2], total[OCTETS][2] = {}, sums[OCTETS][DIM / 16][4] = {};
  const float k_scale = by_head(p, K_SCALE, kv_head, 1.0f);
  UNROLL
  for (int o = 0; o < OCTETS; o++) {
    const int row = first_row + 8 * o + g;
    const float q_scale = load_query(p, sequence, kv_head * GROUP + row, row < GROUP, q[o]);
    UNROLL
    for (int r = 0; r < 2; r++) {
      factor[o][r] = __shfl_sync(ALL_LANES, q_scale, 8 * t + 4 * r) * k_scale * p.scale * LOG2E;
      top[o][r] = -INFINITY;
    }
  }
  // Ahead of K and V, because behind their loads a read of the query would wait for them all.
  __shared__ __align__(8) Shifts shifts;
  if constexpr (FP8_CACHE) find_shifts(p, shifts, centres, sequence, kv_head, first_row);
  load_keys(key);
  load_values();
  look_ahead(key + ROUND);

  for (; key < end; key += ROUND) {
    float logits[CHUNKS][OCTETS][4] = {};
    UNROLL
    for (int c = 0; c < CHUNKS; c++) {
      UNROLL
      for (int w = 0; w < K_WORDS; w++) {
        const u32 a[4] = {low_pair(k[c][0][w]), low_pair(k[c][1][w]), high_pair(k[c][0][w]),
                          high_pair(k[c][1][w])};
        UNROLL
        for (int o = 0; o < OCTETS; o++)
          warp_mma<f16>(logits[c][o], a, q[o][2 * w], q[o][2 * w + 1]);
      }
    }
    // V's scale goes into the weight, and its `headroom` into the maximum, so that fp16 holds both.
    bool live[CHUNKS][2];
    float k_scales[CHUNKS][2], v_scales[CHUNKS][2], headroom[CHUNKS][2];
    UNROLL
    for (int i = 0; i < 2 * CHUNKS; i++) {
      const int c = i / 2, r = i % 2;
      live[c][r] = chunks[c].has(g + 8 * r);
      k_scales[c][r] = FP8_CACHE ? __uint_as_float(key_scales[c][r].x << 16) : 1.0f;
      v_scales[c][r] = FP8_CACHE ? __uint_as_float(key_scales[c][r].y << 16) : 1.0f;
      headroom[c][r] = __log2f(fmaxf(v_scales[c][r], 0x1p-60f));
    }
    load_keys(key + ROUND);

    u32 weights[CHUNKS][OCTETS][2];
    UNROLL
    for (int o = 0; o < OCTETS; o++) {
      float highest[2] = {top[o][0], top[o][1]};
      UNROLL
      for (int i = 0; i < 4 * CHUNKS; i++) {
        float& logit = logits[i / 4][o][i % 4];
        logit *= factor[o][i % 2] * k_scales[i / 4][i % 4 / 2];
        if constexpr (FP8_CACHE) {
          const u32 bits = __float_as_uint(k_scales[i / 4][i % 4 / 2]);
          const float2 pair =
              *(const float2*)&shifts[bits >> 31 << 1 | bits >> 16 & 1][8 * o + 2 * t];
          logit += i % 2 ? pair.y : pair.x;
        }
        if (SOFTCAP) logit = soft_capped(logit, p.softcap);
        logit = live[i / 4][i % 4 / 2] ? logit : -INFINITY;
        highest[i % 2] =
            fmaxf(highest[i % 2], FP8_CACHE ? logit + headroom[i / 4][i % 4 / 2] : logit);
      }
      if (__any_sync(ALL_LANES, highest[0] > top[o][0] || highest[1] > top[o][1])) {
        UNROLL
        for (int r = 0; r < 2; r++) {
          const float raised = across_lanes<4, 32>(highest[r], Max());
          const float rescale = raised == top[o][r] ? 1.0f : fast_exp2(top[o][r] - raised);
          top[o][r] = raised;
          total[o][r] *= rescale;
          UNROLL
          for (int i = 0; i < DIM / 8; i++) sums[o][i / 2][i % 2 * 2 + r] *= rescale;
        }
      }
      UNROLL
      for (int i = 0; i < 2 * CHUNKS; i++) {
        float pair[2];
        UNROLL
        for (int r = 0; r < 2; r++) {
          const float base = top[o][r] == -INFINITY ? 0.0f : top[o][r];
          total[o][r] += pair[r] = fast_exp2(logits[i / 2][o][i % 2 * 2 + r] - base + LIFT);
          pair[r] *= v_scales[i / 2][i % 2];
        }
        weights[i / 2][o][i % 2] = transposed(pack2<f16>(pair[0], pair[1]));
      }
    }

    UNROLL
    for (int c = 0; c < CHUNKS; c++) {
      UNROLL
      for (int i = 0; i < DIM / 16; i++) {
        // Two channels of two keys, interleaved so that each pair holds one channel.
        const u32 select = i % 2 ? 0x7362 : 0x5140;
        const u32 early = __byte_perm(v[c][0][i / 2], v[c][1][i / 2], select);
        const u32 late = __byte_perm(v[c][2][i / 2], v[c][3][i / 2], select);
        const u32 a[4] = {low_pair(early), high_pair(early), low_pair(late), high_pair(late)};
        UNROLL
        for (int o = 0; o < OCTETS; o++)
          warp_mma<f16>(sums[o][i], a, weights[c][o][0], weights[c][o][1]);
      }
    }
    load_values();
    look_ahead(key + 2 * ROUND);
  }

  extern __shared__ __align__(16) u8 shared[];
  Joined& joined = *(Joined*)shared;
  UNROLL
  for (int j = 0; j < 2 * OCTETS; j++) {
    const int o = j / 2, r = j % 2, row = 8 * o + 2 * t + r;
    const float whole = across_lanes<4, 32>(total[o][r], Sum());
    if (row >= LIVE_ROWS) continue;
    joined.stats[warp][row] = {top[o][r], whole};
    UNROLL
    for (int w = 0; w < V_WORDS; w++) {
      const float (&a)[4] = sums[o][2 * w], (&b)[4] = sums[o][2 * w + 1];
      const int channel = w / V_RUN * 128 + 4 * (V_RUN * g + w % V_RUN);
      *(float4*)&joined.sums[warp][row][channel] = {a[r], a[r + 2], b[r], b[r + 2]};
    }
  }
  __syncthreads();
  for (int row = warp; row < min(ROWS, GROUP - first_row); row += WARPS) {
    finish_row(p, joined, row, kv_head * GROUP + first_row + row, share);
  }
}
