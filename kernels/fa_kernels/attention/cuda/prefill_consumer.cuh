// The consumers of a prefill block: both MMAs, the softmax between them, and the output.
//
// In a step, a warpgroup makes the last tile's weights in parts, and starts P x V on each
// part as it is made. Then it starts Q x K, and meanwhile adds that product to its sums.
// The other warpgroup's MMAs fill the time that it needs for the rows' maxima. The stream has no
// gap between items: an item's last P x V is followed by the next one's first Q x K.
//
// Hopper's FP8 MMA keeps only about 14 bits in its accumulator. So each tile's P x V starts from
// zero, and joins the fp32 sum through the multiply-add that rescales it anyway. That also lets
// each tile scale its weights by its own maximum, so that no long, flat tail is flushed to zero.
//
// Constants: Out, SINKS, DENSE_MASK, BLOCK_MASK, RETURNS_LSE, V_DIM, and those of the headers.
#pragma once

#include "attention/cuda/prefill_scores.cuh"
#include "attention/cuda/prefill_staging.cuh"
#include "quant/cuda/steps.cuh"

// A tile this far below the row's maximum no longer matters. One further down counts as this far.
constexpr float P_REACH = 48.0f;
constexpr int SUMS = V_TILE / 2;
constexpr int KEYS_AT_ONCE = SOFTCAP ? KEYS : 32;  // whose weights are made before P x V takes them
static_assert(ITEMS == 2 || HALF_SCORES);  // other scores read their slot of queries to the end

struct Epilogue {
  Out* out;
  float* scales;
  const float* static_scale;
};

struct DenseMask {
  const u8* entries;
  i64 key_stride;
};

INLINE void hide_keys(Scores& scores, const Item& item, const Step& step, int row, DenseMask mask) {
  const int column = threadIdx.x % 4 * 2, key = step.first_key + column;
  UNROLL
  for (int r = 0; r < 2; r++) {
    int2 range = item.range[row + 8 * r];
    if (BLOCK_MASK && step.flags & IGNORES_RANGES) range = {step.first_key, step.first_key + KEYS};
    UNROLL
    for (int word = 0; word < 4; word++) {
      const int base = key + 32 * word;  // the key of bit 0
      const u32 in_range =
          bits_between(range.x - base, range.y - base) & ~(step.hidden[word] >> column);
      const auto sees = [&](int bit) {
        bool visible = in_range >> bit & 1;
        if (DENSE_MASK && visible) {
          visible = mask.entries[item.mask[row + 8 * r] + (base + bit) * mask.key_stride];
        }
        return visible;
      };
      UNROLL
      for (int i = 0; i < 4; i++) {
        scores.hide(16 * word + 4 * i + 2 * r, sees(8 * i), sees(8 * i + 1));
      }
    }
  }
}

INLINE void store_rows(const Epilogue& epilogue, const Item& item, int row, float (&sums)[SUMS],
                       const float (&total)[2], const float (&top)[2], const float (&depth)[2]) {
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
    if (SINKS && whole != 0.0f)
      whole += TOP_WEIGHT * fast_exp2(item.sink[row + 8 * r] - top[r] + depth[r]);
    if (RETURNS_LSE && offset >= 0 && column == 0) {
      item.lse[row + 8 * r] =
          (top[r] + (__log2f(whole * (1 / TOP_WEIGHT)) - depth[r])) * (1 / LOG2E);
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

INLINE void consume(Stream& stream, const Epilogue& epilogue, DenseMask mask, float scale,
                    float softcap) {
  const int warpgroup = uniform(threadIdx.x / 128 - 1);
  // Through a shuffle, so that it stays in a register and is not worked out again at each step.
  const int own_row = (threadIdx.x - PRODUCER_THREADS) / 32 * 16 + threadIdx.x % 32 / 4;
  const int row = __shfl_xor_sync(ALL_LANES, own_row, 1);
  // Weights, sums and totals lag one step behind. They are relative to that tile's largest logit,
  // which lies `depth` below the row's `top`. Held as one number, a huge top would round it away.
  float sums[SUMS] = {}, total[2] = {}, top[2] = {}, depth[2] = {}, rescale[2] = {};
  Scores scores;
  float row_factors[2] = {};  // only integer scores gain by keeping these in registers
  u32 item = -1, n = 0;
  int2 header;  // a step's flags and K's scale

  const auto read_header = [&](u32 step) {
    stream.steps.wait_to_read(step);
    header = *(const int2*)&stream.step[step % STAGES];
  };
  const auto next_flags = [&] { return uniform(header.x); };
  const auto run_step = [&](const int flags, bool keeps_factors) {
    const u32 stage = n % STAGES;
    if (flags & STARTS_ITEM) {
      stream.items.wait_to_read(++item);
      if constexpr (STAGES_QUERIES) {
        quantize_staged(stream.q[item % 2], stream.item[item % ITEMS], row, scale * LOG2E);
      }
      scores.start_item(stream.q[item % 2]);
    }
    float product[SUMS + 4];
    u32 weights[16];
    const u32 v = shared_address(stream.v[stage]);
    UNROLL
    for (int first = 0; first < KEYS; first += KEYS_AT_ONCE) {
      UNROLL
      for (int i = first / 8; i < (first + KEYS_AT_ONCE) / 8; i++) {
        weights[i] = scores.weights(i);
        asm volatile("" : "+r"(weights[i])::"memory");
      }
      mma_begin();
      UNROLL
      for (int key = first; key < first + KEYS_AT_ONCE; key += 32) {
        mma(product, weights + key / 8, descriptor<KEYS, V_TILE>(v, key), key > 0);
      }
    }
    mma_commit();
    mma_begin();
    Scores::Products products;
    scores.start_mma(products, stream, item, warpgroup, stage);
    mma_commit();

    const Item& rows = stream.item[item % ITEMS];
    if (INTEGER_SCORES && flags & STARTS_ITEM) {
      __syncwarp();
      row_factors[0] = rows.factor[row], row_factors[1] = rows.factor[row + 8];
    }
    if (keeps_factors) {
      read_header(n + 1);  // there is nothing else to do until P x V ends
    } else {
      const float k_scale = __int_as_float(header.y);
      if (INTEGER_SCORES) scores.set_factors(row_factors[0] * k_scale, row_factors[1] * k_scale);
      else scores.set_factors(rows.factor[row] * k_scale, rows.factor[row + 8] * k_scale);
    }
    mma_wait<1>();
    pin(product), pin(weights);
    UNROLL
    for (int i = 0; i < SUMS; i++) sums[i] = fmaf(sums[i], rescale[i / 2 % 2], product[i]);
    UNROLL
    for (int r = 0; r < 2; r++) total[r] = fmaf(total[r], rescale[r], product[SUMS + 2 * r]);
    pin(sums), pin(total);

    if (flags & (STARTS_ITEM | ENDS_STREAM)) {
      const u32 finished = flags & STARTS_ITEM ? item - 1 : item;
      if (n > 0) {
        store_rows(epilogue, stream.item[finished % ITEMS], row, sums, total, top, depth);
        stream.items.read(finished);
      } else if (ITEMS > 2) {
        stream.holds_first_queries.arrive_as_warp();
      }
      // Not an assignment, for which ptxas would copy all sums at every step.
      UNROLL
      for (float& sum : sums) sum = fminf(fabsf(sum), 0.0f);
      UNROLL
      for (int r = 0; r < 2; r++) total[r] = depth[r] = 0.0f, top[r] = NO_LOGIT;
    }
    // Wide scores would lose up to a tenth if they read it before the sums.
    if (!keeps_factors && !(flags & ENDS_STREAM)) read_header(n + 1);

    mma_wait<0>();
    scores.finish_mma(products, flags & MASKED, stream.key_scales[stage], softcap);
    if (flags & MASKED) hide_keys(scores, rows, stream.step[stage], row, mask);
    stream.steps.read(n++);

    float highest[2];
    scores.find_maxima(highest);
    UNROLL
    for (int r = 0; r < 2; r++) {
      const float new_top = fmaxf(top[r], highest[r]), below = new_top - highest[r];
      // Integer scores give no weight that is NaN, so the depth carries it.
      const float new_depth = INTEGER_SCORES ? min_nan(below, P_REACH) : fminf(below, P_REACH);
      rescale[r] = fast_exp2((top[r] - new_top) + (new_depth - depth[r]));
      top[r] = new_top, depth[r] = new_depth;
    }
  };

  read_header(0);
  for (;;) {
    const int flags = next_flags();
    run_step(flags, false);
    if (flags & ENDS_STREAM) return;
    // Most steps have no flags, and get a copy of the code without branches, 30 clocks each.
    if (next_flags()) continue;
    do run_step(0, HALF_SCORES);
    while (!next_flags());
  }
}

// Consumers take the registers that they need not to spill, and the producers share the rest.
constexpr int CONSUMER_REGISTERS = !HALF_SCORES || PADDED > 128 ? 232 : STAGES_QUERIES ? 224 : 216;

template <int THREADS> INLINE void become_producer() {
  constexpr int WARPGROUPS = THREADS / 128, ALL = 512 / WARPGROUPS / 8 * 8 * WARPGROUPS;
  constexpr int OWN = (ALL - 2 * CONSUMER_REGISTERS) / (WARPGROUPS - 2);
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(OWN));
}

INLINE void become_consumer() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
}
