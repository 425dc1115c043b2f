// The consumers of a prefill block: both MMAs, the softmax between them, and the output.
//
// In a step, a warpgroup makes the last tile's weights 32 keys at a time, and starts P x V on each
// part while it makes the next. Then it starts Q x K, and meanwhile adds that product to its sums.
// The other warpgroup's MMAs fill the time that it needs for the rows' maxima. The stream has no
// gap between items: an item's last P x V is followed by the next one's first Q x K.
//
// Hopper's FP8 MMA keeps only about 14 bits in its accumulator. So each tile's P x V starts from
// zero, and joins the fp32 sum through the multiply-add that rescales it anyway. That also lets
// each tile scale its weights by its own maximum, so that no long, flat tail is flushed to zero.
//
// A weight is never computed as a float. An e4m3 code is close to 8 * log2(value) + 56, so one
// multiply-add and a rounding turn a score into its weight's code. That is off by up to 3%,
// which is less than the rounding to e4m3 itself, and the total is that of the codes' values.
//
// A thread is (g, t) = (lane / 4, lane % 4). It holds rows g and g + 8 of its warp's 16, and
// columns 2t and 2t + 1 of each 8.
//
// Constants: Out, SOFTCAP, SINKS, DENSE_MASK, V_DIM, and those of quant_steps.cuh.
#pragma once

#include "prefill_stream.cuh"
#include "quant_steps.cuh"

// The code of a tile's largest weight, 256, less the mean error of the logarithm. It still
// rounds to that code, so the largest weight is exact and the others have no bias.
constexpr float TOP_CODE = 120.0f - 0.458f, TOP_WEIGHT = 256.0f;
constexpr float P_REACH = 32.0f;  // a tile this far below the row's maximum no longer matters
constexpr float ULP = 0x1p-24f;   // fp16 rounds a multiple of this to an integer in its low byte
constexpr float NO_LOGIT = -0x1p100f;  // finite, so that differences of it are no NaN
constexpr int SUMS = V_TILE / 2;

struct Epilogue {
  Out* out;
  float* scales;
  const float* static_scale;
};

struct DenseMask {
  const u8* entries;
  i64 key_stride;
};

template <class T> struct ScoreOf {
  using type = float;
};
template <> struct ScoreOf<s8> {
  using type = int;
};

INLINE u32 weight_codes(float a, float b, float c, float d) {
  u32 even, odd;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(even) : "f"(c), "f"(a));
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(odd) : "f"(d), "f"(b));
  return __byte_perm(even, odd, 0x6240);
}

INLINE void hide_keys(float (&logits)[64], const Item& item, const Step& step, int row,
                      DenseMask mask) {
  const int column = threadIdx.x % 4 * 2, key = step.first_key + column;
  UNROLL
  for (int r = 0; r < 2; r++) {
    const int2 range = item.range[row + 8 * r];
    UNROLL
    for (int word = 0; word < 4; word++) {
      const int base = key + 32 * word;  // the key of bit 0
      const u32 seen =
          bits_between(range.x - base, range.y - base) & ~(step.hidden[word] >> column);
      UNROLL
      for (int i = 0; i < 8; i++) {
        const int bit = i / 2 * 8 + i % 2;
        bool visible = seen >> bit & 1;
        if (DENSE_MASK && visible) {
          visible = mask.entries[item.mask[row + 8 * r] + (base + bit) * mask.key_stride];
        }
        float& logit = logits[16 * word + i / 2 * 4 + 2 * r + i % 2];
        logit = visible ? logit : -INFINITY;
      }
    }
  }
}

INLINE void store_rows(const Epilogue& epilogue, const Item& item, int row,
                       const float (&sums)[SUMS], const float (&total)[2],
                       const float (&anchor)[2]) {
  // A dynamic scale covers RUNS runs of 16 channels, of which a thread holds 4 each.
  constexpr int RUNS = QUANT && !QUANT_STATIC ? QUANT_GROUP / 16 : 1;
  const int column = threadIdx.x % 4 * 4;
  const float given = QUANT && QUANT_STATIC ? __ldg(epilogue.static_scale) : 0.0f;
  UNROLL
  for (int r = 0; r < 2; r++) {
    const i64 offset = item.out[row + 8 * r];
    const auto exists = [&](int channel) {
      return offset >= 0 && (V_DIM % V_TILE == 0 || channel < item.channels);
    };
    float whole = total[r];
    if (SINKS && whole != 0.0f) whole += TOP_WEIGHT * fast_exp2(item.sink[row + 8 * r] - anchor[r]);
    const float inverse = __fdividef(1.0f, whole);
    if (offset < 0 && (!QUANT || QUANT_STATIC)) continue;  // a dynamic scale needs all lanes
    UNROLL
    for (int start = 0; start < V_TILE / 16; start += RUNS) {
      float x[4 * RUNS];
      UNROLL
      for (int run = 0; run < RUNS; run++) {
        const auto v_scale = *(const Vector<float, 4>*)&item.v_scale[16 * (start + run) + column];
        UNROLL
        for (int i = 0; i < 4; i++) {
          const float sum = sums[8 * (start + run) + i % 2 * 4 + 2 * r + i / 2];
          x[4 * run + i] = whole == 0.0f ? 0.0f : sum * inverse * v_scale.at[i];
        }
      }
      if constexpr (QUANT) {
        const float scale = quantize_output<4>(x, given);
        if (!QUANT_STATIC && column == 0 && exists(16 * start)) {
          epilogue.scales[(offset + 16 * start) / QUANT_GROUP] = scale;
        }
      }
      UNROLL
      for (int run = 0; run < RUNS; run++) {
        const int channel = 16 * (start + run) + column;
        if (exists(channel)) store<4>(epilogue.out + offset + channel, x + 4 * run);
      }
    }
  }
}

// The largest of a row's 128 logits, of which this thread holds 32.
INLINE float row_maximum(const float (&logits)[64], int r) {
  float even = logits[2 * r], odd = logits[2 * r + 1];
  UNROLL
  for (int i = 4 + 2 * r; i < 64; i += 4) {
    even = fmaxf(even, logits[i]), odd = fmaxf(odd, logits[i + 1]);
  }
  // Three shuffles at once take less time than two in turn.
  const float own = fmaxf(even, odd);
  float highest = own;
  UNROLL
  for (int lane = 1; lane < 4; lane++) {
    highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, own, lane));
  }
  return highest;
}

INLINE void consume(Stream& stream, const Epilogue& epilogue, DenseMask mask, float softcap) {
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128 - 1, 0);
  // Through a shuffle, so that it stays in a register and is not worked out again at each step.
  const int own_row = (threadIdx.x - PRODUCER_THREADS) / 32 * 16 + threadIdx.x % 32 / 4;
  const int row = __shfl_xor_sync(ALL_LANES, own_row, 1);
  // Weights, sums and totals are relative to a tile's `anchor`. They lag one step behind.
  float sums[SUMS] = {}, total[2] = {}, top[2] = {}, anchor[2] = {}, rescale[2] = {};
  float logits[64] = {}, slope[2] = {};
  u32 item = -1;
  int2 header;  // a step's flags and K's scale
  bool has_header = false;

  for (u32 n = 0;; n++) {
    const u32 stage = n % STAGES;
    if (!has_header) {
      stream.steps.wait_to_read(n);
      header = *(const int2*)&stream.step[stage];
    }
    float product[SUMS + 4];
    const u32 v = shared_address(stream.v[stage]);
    const int flags = __shfl_sync(ALL_LANES, header.x, 0);
    if (flags & STARTS_ITEM) stream.items.wait_to_read(++item);
    u32 weights[16];
    float offset[2];
    UNROLL
    for (int r = 0; r < 2; r++) offset[r] = __fmaf_rd(anchor[r], -8 * ULP, TOP_CODE * ULP);
    UNROLL
    for (int key = 0; key < KEYS; key += 32) {
      UNROLL
      for (int i = key / 8; i < key / 8 + 4; i++) {
        const int r = i % 2;
        const float* x = logits + i / 2 * 8 + 2 * r;
        const auto code = [&](int j) { return fmaf(x[j], slope[r], offset[r]); };
        weights[i] = weight_codes(code(0), code(1), code(4), code(5));
        asm volatile("" : "+r"(weights[i])::"memory");
      }
      mma_begin();
      mma(product, weights + key / 8, descriptor<KEYS, V_TILE>(v, key), key > 0);
      if (key + 32 < KEYS) keep_order(flags >= 0), pin(offset);
    }
    mma_commit();
    mma_begin();
    typename ScoreOf<Code>::type scores[64];
    const u32 q = shared_address(stream.q[item % 2]) + warpgroup * 64 * min(PADDED, 128);
    const u32 k = shared_address(stream.k[stage]);
    UNROLL
    for (int i = 0; i < PADDED; i += 32) {
      mma(scores, descriptor<PADDED, ROWS>(q, i), descriptor<PADDED, KEYS>(k, i), i > 0);
    }
    mma_commit();

    const Item& rows = stream.item[item % 2];
    float factor[2];
    UNROLL
    for (int r = 0; r < 2; r++) factor[r] = rows.factor[row + 8 * r] * __int_as_float(header.y);
    mma_wait<1>();
    pin(product), pin(weights);
    UNROLL
    for (int i = 0; i < SUMS; i++) sums[i] = fmaf(sums[i], rescale[i / 2 % 2], product[i]);
    UNROLL
    for (int r = 0; r < 2; r++) total[r] = fmaf(total[r], rescale[r], product[SUMS + 2 * r]);
    pin(factor);

    // The branch also keeps ptxas from putting the sums above off until Q x K is done.
    if (flags & (STARTS_ITEM | ENDS_STREAM)) {
      const u32 finished = flags & STARTS_ITEM ? item - 1 : item;
      if (n > 0) {
        store_rows(epilogue, stream.item[finished % 2], row, sums, total, anchor);
        stream.items.read(finished);
      }
      // Not an assignment, for which ptxas would copy all sums at every step.
      UNROLL
      for (float& sum : sums) sum = fminf(fabsf(sum), 0.0f);
      UNROLL
      for (int r = 0; r < 2; r++) total[r] = 0.0f, top[r] = anchor[r] = NO_LOGIT;
    }
    has_header = stream.steps.peek(n + 1, &stream.step[(n + 1) % STAGES], header);

    mma_wait<0>();
    pin(scores);
    if (flags & ENDS_STREAM) return;
    UNROLL
    for (int i = 0; i < 64; i++) logits[i] = float(scores[i]);
    if (SOFTCAP || flags & MASKED) {
      UNROLL
      for (int i = 0; i < 64; i++) {
        logits[i] *= factor[i / 2 % 2];
        if (SOFTCAP) logits[i] = soft_capped(logits[i], softcap);
      }
      factor[0] = factor[1] = 1.0f;
      if (flags & MASKED) hide_keys(logits, rows, stream.step[stage], row, mask);
    }
    stream.steps.read(n);

    UNROLL
    for (int r = 0; r < 2; r++) {
      // Rounding up here, and down in `offset`, keeps a code from passing TOP_CODE at any size.
      const float highest = __fmul_ru(row_maximum(logits, r), factor[r]);
      top[r] = fmaxf(top[r], highest);
      const float next = fmaxf(highest, top[r] - P_REACH);
      rescale[r] = fast_exp2(anchor[r] - next);
      anchor[r] = next;
      slope[r] = factor[r] * (8 * ULP);
    }
  }
}

// Of 512 registers a lane, each consumer warpgroup takes 232, which it needs not to spill.
INLINE void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
INLINE void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }
