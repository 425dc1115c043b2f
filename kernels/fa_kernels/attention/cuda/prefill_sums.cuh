// A consumer's running sums of P x V, and how they become the output.
//
// Hopper's FP8 MMA keeps only about 14 bits in its accumulator. So each tile's P x V starts from
// zero, and joins the fp32 sums through a multiply-add. That also lets each tile scale its weights
// by its own maximum, so that no long, flat tail is flushed to zero.
//
// Constants: Out, SINKS, RETURNS_LSE, V_DIM, and those of the headers.
#pragma once

#include "attention/cuda/prefill_scores.cuh"
#include "quant/cuda/steps.cuh"

constexpr int SUMS = V_TILE / 2;
// How far a tile's largest logit may lie above the base, in log2 units. fp32 has room for more.
constexpr float HEADROOM = 48.0f;

struct Epilogue {
  Out* out;
  float* scales;
  const float* static_scale;
};

// A row's sums are relative to a `base` logit. That is the largest of its first tile, and moves
// only for a tile far above it, so most steps need not rescale anything.
struct Sums {
  using Product = float[SUMS + 4];  // the last four are the totals of the weights
  float sums[SUMS] = {}, total[2] = {}, base[2] = {}, share[2];

  INLINE void clear() {
    // Not an assignment, for which ptxas would copy all sums at every step.
    UNROLL
    for (float& sum : sums) sum = fminf(fabsf(sum), 0.0f);
    total[0] = total[1] = 0.0f;
  }

  INLINE void start_at(const float (&highest)[2]) {
    UNROLL
    for (int r = 0; r < 2; r++) base[r] = fmaxf(highest[r], NO_LOGIT);
  }

  // Prepares to add a tile with these largest logits. Integer scores give no weight that is NaN, so
  // the share carries it.
  INLINE void weigh(const float (&highest)[2]) {
    // Never a multiply-add, which would leave the rounding error of a huge logit.
    float height[2] = {__fsub_rn(highest[0], base[0]), __fsub_rn(highest[1], base[1])};
    if (__any_sync(ALL_LANES, fmaxf(height[0], height[1]) > HEADROOM)) {
      float shrink[2];
      UNROLL
      for (int r = 0; r < 2; r++) {
        const bool moves = height[r] > HEADROOM;  // or a row's rounding would depend on the others
        shrink[r] = moves ? fast_exp2(-height[r]) : 1.0f;
        base[r] = moves ? highest[r] : base[r], height[r] = __fsub_rn(highest[r], base[r]);
        total[r] *= shrink[r];
      }
      UNROLL
      for (int i = 0; i < SUMS; i++) sums[i] *= shrink[i / 2 % 2];
    }
    UNROLL
    for (int r = 0; r < 2; r++) share[r] = fast_exp2(height[r]);
  }

  // To the sums FIRST <= i < END. The totals go with the last.
  template <int FIRST = 0, int END = SUMS> INLINE void add(const Product& product) {
    UNROLL
    for (int i = FIRST; i < END; i++) sums[i] = fmaf(product[i], share[i / 2 % 2], sums[i]);
    UNROLL
    for (int r = 0; r < 2 && END == SUMS; r++) {
      total[r] = fmaf(product[SUMS + 2 * r], share[r], total[r]);
    }
    if (FIRST == 0) pin(sums), pin(total);
  }

  INLINE void store_rows(const Epilogue& epilogue, const Item& item, int row) {
    // A dynamic scale covers RUNS runs of 16 channels, of which a thread holds 4 each.
    constexpr int RUNS = QUANT && !QUANT_STATIC ? QUANT_GROUP / 16 : 1;
    const int column = threadIdx.x % 4 * 4;
    const float static_scale = QUANT && QUANT_STATIC ? __ldg(epilogue.static_scale) : 0.0f;
    UNROLL
    for (int r = 0; r < 2; r++) {
      const i64 offset = item.out[row + 8 * r];
      const auto exists = [&](int channel) {
        return offset >= 0 && (V_DIM % V_TILE == 0 || channel < item.channels);
      };
      float whole = total[r];
      if (SINKS && whole != 0.0f) whole += TOP_WEIGHT * fast_exp2(item.sink[row + 8 * r] - base[r]);
      if (RETURNS_LSE && offset >= 0 && column == 0) {
        item.lse[row + 8 * r] = (base[r] + __log2f(whole * (1 / TOP_WEIGHT))) * (1 / LOG2E);
      }
      const float inverse = whole == 0.0f ? 0.0f : __fdividef(1.0f, whole);
      if (__any_sync(ALL_LANES, whole == 0.0f)) {  // zero weights times a NaN in V are not zero
        UNROLL
        for (int i = 0; i < SUMS; i++) sums[i] = i / 2 % 2 == r && whole == 0.0f ? 0.0f : sums[i];
      }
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
            x[4 * run + i] = sum * inverse * v_scale.at[i];
            if (QUANT) x[4 * run + i] = saturated<Model>(x[4 * run + i]);
          }
        }
        if constexpr (QUANT) {
          const float scale = quantize_output<4>(x, static_scale);
          if (!QUANT_STATIC && column == 0 && exists(16 * start)) {
            epilogue.scales[(offset + 16 * start) / QUANT_GROUP] = scale;
          }
        }
        UNROLL
        for (int run = 0; run < RUNS; run++) {
          const int channel = 16 * (start + run) + column;
          if (!exists(channel)) continue;
          Out* to = epilogue.out + offset + channel;
          const float* own = x + 4 * run;
          const auto pair = [&](int i) { return pack2_saturated<Model>(own[i], own[i + 1]); };
          if constexpr (QUANT) store<4>(to, own);
          else *(uint2*)to = {pair(0), pair(2)};
        }
      }
    }
  }
};
