// A consumer's share of Q x K for one tile of keys, and how it becomes the tile's 8-bit weights.
//
// A weight is never computed as a float. An e4m3 code is close to 8 * log2(value) + 56, so a
// multiply-add and a rounding turn a score into its weight's code. That is off by up to 3%,
// which is less than the rounding to e4m3 itself, and the total is that of the codes' values.
//
// A thread is (g, t) = (lane / 4, lane % 4). It holds rows g and g + 8 of its warp's 16, and
// columns 2t and 2t + 1 of each 8: score i lies in row i / 2 % 2 and column i / 4 * 8 + i % 2.
//
// Constants: Code, HALF_SCORES, SOFTCAP, SCALES_MASKED_KEYS.
#pragma once

#include "attention/cuda/prefill_stream.cuh"

// A tile's largest weight. The logarithm's error at this code is its mean error over all codes, so
// the largest weight is exact and the others have no bias.
constexpr float TOP_WEIGHT = 448.0f, TOP_CODE = 126.0f;
constexpr float NO_LOGIT = -0x1p100f;  // finite, so that differences of it are no NaN
constexpr float ULP = 0x1p-24f;  // fp16 rounds a multiple of this to an integer in its low byte

// Combines the four threads of a row. Three shuffles at once take less time than two in turn.
template <class T, class Combine> INLINE T across_row(T own, Combine combine) {
  T all = own;
  UNROLL
  for (int lane = 1; lane < 4; lane++) all = combine(all, __shfl_xor_sync(ALL_LANES, own, lane));
  return all;
}

struct MaxHalves {
  INLINE u32 operator()(u32 a, u32 b) const {
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

// One half of a word, twice. Spelled so, it costs no instruction.
INLINE u32 both_halves(u32 word, bool high) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[high]));
  return word;
}

template <bool CONDITION, class A, class B> struct Either {
  using type = A;
};
template <class A, class B> struct Either<false, A, B> {
  using type = B;
};

// In 32 bits. All kinds of scores have the same methods, which a step calls in this order.
struct FullScores {
  using Products = Either<same<Code, s8>, int, float>::type[64];
  float logits[64] = {}, factor[2], slope[2] = {}, offset[2] = {};

  // `slot` holds the queries from now on.
  INLINE void start_item(const u8* slot) {}

  INLINE void start_mma(auto& products, const Operands& operands, u32 stage, bool adds = false) {
    UNROLL
    for (int i = 0; i < PADDED; i += 32) {
      mma(products, operands.q[i / 32], operands.keys(stage, i), adds || i > 0);
    }
  }

  // From a score to a logit in log2 units. `of_rows` is `Item::factor` at the thread's first row.
  INLINE void set_factors(const float* of_rows, float k_scale, bool starts_item) {
    factor[0] = of_rows[0] * k_scale, factor[1] = of_rows[8] * k_scale;
    pin(factor);
  }

  INLINE void finish_mma(auto& products, bool is_masked, const float* key_scales, float softcap) {
    pin(products);
    UNROLL
    for (int i = 0; i < 64; i++) logits[i] = float(products[i]);
    scale_logits(is_masked, key_scales, softcap);
  }

  INLINE void scale_logits(bool is_masked, const float* key_scales, float softcap) {
    if (SCALES_MASKED_KEYS && is_masked) {
      UNROLL
      for (int i = 0; i < 64; i += 4) {
        const float2 pair = *(const float2*)(key_scales + 2 * i + threadIdx.x % 4 * 2);
        UNROLL
        for (int j = 0; j < 4; j++) logits[i + j] *= j % 2 ? pair.y : pair.x;
      }
    }
    if (!SOFTCAP && !is_masked) return;
    UNROLL
    for (int i = 0; i < 64; i++) {
      logits[i] *= factor[i / 2 % 2];
      if (SOFTCAP) logits[i] = soft_capped(logits[i], softcap);
    }
    factor[0] = factor[1] = 1.0f;
  }

  INLINE void hide(int i, bool sees_first, bool sees_second) {
    logits[i] = sees_first ? logits[i] : -INFINITY;
    logits[i + 1] = sees_second ? logits[i + 1] : -INFINITY;
  }

  template <class Combine> INLINE float over_row(int r, Combine combine) const {
    float even = logits[2 * r], odd = logits[2 * r + 1];
    UNROLL
    for (int i = 4 + 2 * r; i < 64; i += 4) {
      even = combine(even, logits[i]), odd = combine(odd, logits[i + 1]);
    }
    return across_row(combine(even, odd), combine);
  }

  // The largest logit of each row, which gets TOP_CODE. A row that is all hidden gets no weight.
  INLINE void find_maxima(float (&highest)[2]) {
    // Rounding up here, and down in `offset`, keeps a code from passing TOP_CODE at any size.
    UNROLL
    for (int r = 0; r < 2; r++) {
      highest[r] = __fmul_ru(over_row(r, Max()), factor[r]);
      slope[r] = factor[r] * (8 * ULP);
      offset[r] = __fmaf_rd(fmaxf(highest[r], NO_LOGIT), -8 * ULP, TOP_CODE * ULP);
    }
  }

  INLINE float code(int word, int j) const {
    return fmaf(logits[word / 2 * 8 + word % 2 * 2 + j], slope[word % 2], offset[word % 2]);
  }

  // Word i of an MMA's A operand.
  INLINE u32 weights(int i) const {
    u32 even, odd;
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(even) : "f"(code(i, 4)), "f"(code(i, 0)));
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(odd) : "f"(code(i, 5)), "f"(code(i, 1)));
    return __byte_perm(even, odd, 0x6240);
  }
};

// In fp16, two to a register, which saves a third of the arithmetic and makes room for the queries.
// Rounding them costs a tenth as much as rounding Q and K to e4m3 has, or less.
//
// A code is (score * unit + offset) * slope + TOP_CODE, in ULPs. One factor would not fit fp16, and
// `unit` is a power of two, so that the difference from the row's maximum is exact.
struct HalfScores {
  using Products = u32[32];
  u32 pairs[32] = {}, queries[PADDED / 8] = {};
  u32 units = 0, slopes = 0, offsets = 0;  // a half for each row
  float factor[2] = {};

  INLINE void start_item(const u8* slot) {
    const int row = (threadIdx.x - PRODUCER_THREADS) / 32 * 16 + threadIdx.x % 16;
    UNROLL
    for (int i = 0; i < PADDED / 32; i++) {
      const u32 at = swizzled<PADDED, ROWS>(row, 2 * i + threadIdx.x % 32 / 16);
      load_matrices<false>(queries + 4 * i, shared_address(slot + at));
    }
  }

  INLINE void start_mma(Products& products, const Operands& operands, u32 stage) {
    UNROLL
    for (int i = 0; i < PADDED; i += 32) {
      mma(products, queries + i / 8, operands.keys(stage, i), i > 0);
    }
  }

  INLINE void set_factors(const float* of_rows, float k_scale, bool) {
    float unit[2], slope[2];
    factor[0] = of_rows[0] * k_scale, factor[1] = of_rows[8] * k_scale;
    UNROLL
    for (int r = 0; r < 2; r++) {
      // Below these bounds all weights are alike, and above them only the largest is left.
      const float step = min_nan(max_nan(factor[r] * 0x1p-7f, 0x1p-34f), 0x1p29f);
      const int power = min(max(__float_as_int(step) & 0x7F800000, 0x33800000), 0x3F800000);
      unit[r] = __int_as_float(power);                       // from 2^-24 to 1
      slope[r] = step * __int_as_float(0x78000000 - power);  // step / unit * 2^-14
    }
    units = pack2<f16>(unit[0], unit[1]), slopes = pack2<f16>(slope[0], slope[1]);
    pin(factor);
  }

  INLINE void finish_mma(Products& products, bool, const float*, float) {
    pin(products);
    UNROLL
    for (int i = 0; i < 32; i++) pairs[i] = products[i];
  }

  INLINE void hide(int i, bool sees_first, bool sees_second) {
    constexpr u32 HIDDEN = 0xFC00;  // minus infinity
    if (!sees_first) pairs[i / 2] = __byte_perm(pairs[i / 2], HIDDEN, 0x3254);
    if (!sees_second) pairs[i / 2] = __byte_perm(pairs[i / 2], HIDDEN, 0x5410);
  }

  INLINE void find_maxima(float (&highest)[2]) {
    u32 best[4] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    UNROLL
    for (int i = 4; i < 32; i++) best[i % 4] = MaxHalves()(best[i % 4], pairs[i]);
    const u32 first = MaxHalves()(best[0], best[2]), second = MaxHalves()(best[1], best[3]);
    const u32 own =
        MaxHalves()(__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632));
    const u32 largest = across_row(own, MaxHalves());
    const float2 both = unpack2<f16>(largest);
    highest[0] = both.x * factor[0], highest[1] = both.y * factor[1];
    constexpr u32 LEAST_FINITE = 0xFBFFFBFF;
    asm("{ .reg .b32 negated; neg.f16x2 negated, %1; mul.rn.f16x2 %0, negated, %2; }"
        : "=r"(offsets)
        : "r"(MaxHalves()(largest, LEAST_FINITE)), "r"(units));
  }

  INLINE u32 weights(int i) const {
    const auto own = [&](u32 halves) { return both_halves(halves, i % 2); };
    u32 codes[2];
    UNROLL
    for (int j = 0; j < 2; j++) {
      asm("fma.rn.f16x2 %0, %1, %2, %3; fma.rn.relu.f16x2 %0, %0, %4, %5;"
          : "=&r"(codes[j])
          : "r"(pairs[i / 2 * 4 + i % 2 + 2 * j]), "r"(own(units)), "r"(own(offsets)),
            "r"(own(slopes)), "r"(u32(TOP_CODE) * 0x10001));
    }
    return __byte_perm(codes[0], codes[1], 0x6420);
  }
};

// INT8's sums, which need no conversion. They start from the bits of the float BIAS and stay below
// 2^22, so each reads as the float BIAS + sum * UNIT. Rounding a row's offset at that size shifts
// its scores by less than two, where rounding Q and K has moved them by hundreds.
//
// A masked tile has a scale for each key, so it takes the way of FullScores to its logits.
struct IntegerScores : FullScores {
  static constexpr float BIAS = 48.0f, UNIT = 0x1p-18f;
  bool is_masked;
  // These and `factor` lead from such a float to codes, of which a logit has 8. Only these scores
  // gain by keeping them in registers.
  float row_factors[2] = {};

  // An MMA of 32 times 1.5 x 1 sets the bias.
  INLINE void start_mma(auto& products, const Operands& operands, u32 stage) {
    set_to_product(products, operands.bias[0], operands.bias[1]);
    FullScores::start_mma(products, operands, stage, true);
  }

  INLINE void set_factors(const float* of_rows, float k_scale, bool starts_item) {
    if (starts_item) {
      __syncwarp();
      row_factors[0] = of_rows[0] * (8 / UNIT), row_factors[1] = of_rows[8] * (8 / UNIT);
    }
    factor[0] = row_factors[0] * k_scale, factor[1] = row_factors[1] * k_scale;
    pin(factor);
  }

  INLINE void finish_mma(auto& products, bool masks, const float* key_scales, float) {
    is_masked = masks;
    pin(products);
    UNROLL
    for (int i = 0; i < 64; i++) logits[i] = __int_as_float(products[i]);
    if (!is_masked) return;
    UNROLL
    for (float& logit : logits) logit -= BIAS;
    factor[0] *= 0.125f, factor[1] *= 0.125f;
    scale_logits(true, key_scales, 0.0f);
  }

  INLINE void find_maxima(float (&highest)[2]) {
    // Positive floats are in the order of their bits, and an integer maximum takes three at once.
    const auto larger = [](float a, float b) {
      return __int_as_float(max(__float_as_int(a), __float_as_int(b)));
    };
    if (is_masked) {
      UNROLL
      for (int r = 0; r < 2; r++) highest[r] = over_row(r, MaxNan());
      UNROLL
      for (int i = 0; i < 64; i++) logits[i] -= highest[i / 2 % 2];  // NaN in a hidden row
      slope[0] = slope[1] = 8.0f, offset[0] = offset[1] = TOP_CODE;
    } else {
      UNROLL
      for (int r = 0; r < 2; r++) {
        const float top = over_row(r, larger);
        highest[r] = fmaf(top, 0.125f, -BIAS / 8) * factor[r];
        // At a steeper slope, rounding the offset could take the largest weight to zero.
        slope[r] = fminf(factor[r], 32 / UNIT);
        offset[r] = __fmaf_rd(top, -slope[r], TOP_CODE);
      }
    }
  }

  // Two roundings and their packing are one instruction, which makes a NaN zero.
  INLINE u32 weights(int i) const {
    const auto rounded = [&](int j) { return __float2int_rn(code(i, j)); };
    u32 word;
    asm("cvt.pack.sat.u8.s32.b32 %0, %4, %3, 0; cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;"
        : "=&r"(word)
        : "r"(rounded(0)), "r"(rounded(1)), "r"(rounded(4)), "r"(rounded(5)));
    return word;
  }
};

constexpr bool INTEGER_SCORES = same<Code, s8> && !SOFTCAP;
using WideScores = Either<INTEGER_SCORES, IntegerScores, FullScores>::type;
using Scores = Either<HALF_SCORES, HalfScores, WideScores>::type;
