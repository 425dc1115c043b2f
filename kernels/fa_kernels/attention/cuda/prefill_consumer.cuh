// The consumers of a prefill block: both MMAs, and the softmax between them.
//
// In a step, a warpgroup makes the last tile's weights in parts, and starts P x V on each
// part as it is made. Then it starts Q x K, and meanwhile adds that product to its sums.
// The other warpgroup's MMAs fill the time that it needs for the rows' maxima. The stream has no
// gap between items: an item's last P x V is followed by the next one's first Q x K.
//
// Constants: THREADS, DENSE_MASK, BLOCK_MASK, and those of the headers.
#pragma once

#include "attention/cuda/prefill_staging.cuh"
#include "attention/cuda/prefill_sums.cuh"

// A plain INT8 step is bound by the issue of its instructions. A maximum issues every other cycle,
// so the sums after the first EARLY_SUMS are left to fill those gaps. Tuned at head size 128.
constexpr bool IS_BOUND_BY_ISSUE = INTEGER_SCORES && PADDED == 128 && V_TILE == 128;
constexpr int EARLY_SUMS = SUMS - 12;
static_assert(ITEMS == 2 || HALF_SCORES);  // other scores read their slot of queries to the end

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

INLINE void consume(Stream& stream, const Epilogue& epilogue, DenseMask mask, float scale,
                    float softcap) {
  const int warpgroup = uniform(threadIdx.x / 128 - 1);
  // Through a shuffle, so that it stays in a register and is not worked out again at each step.
  const int own_row = (threadIdx.x - PRODUCER_THREADS) / 32 * 16 + threadIdx.x % 32 / 4;
  const int row = __shfl_xor_sync(ALL_LANES, own_row, 1);
  Scores scores;
  Sums sums;  // which lag one step behind
  Operands operands;
  float highest[2] = {};  // the largest logits among the scores
  u32 item = -1, n = 0;
  int2 header;  // a step's flags and K's scale

  const auto read_header = [&](u32 step) {
    stream.steps.wait_to_read(step);
    header = *(const int2*)&stream.step[step % STAGES];
  };
  const auto next_flags = [&] { return uniform(header.x); };
  const auto run_step = [&](const int flags, bool is_plain) {
    const u32 stage = n % STAGES;
    if (flags & STARTS_ITEM) {
      stream.items.wait_to_read(++item);
      if constexpr (STAGES_QUERIES) {
        quantize_staged(stream.q[item % 2], stream.item[item % ITEMS], row, scale * LOG2E);
      }
      scores.start_item(stream.q[item % 2]);
    }
    // In a block of four warpgroups, keeping these can make ptxas serialize the MMAs.
    if (!is_plain || THREADS == 512) operands = Operands(stream, item, warpgroup);
    Sums::Product product;
    u32 weights[16];
    const auto start_product = [&](int first, int end) {
      UNROLL
      for (int i = first / 8; i < end / 8; i++) {
        weights[i] = scores.weights(i);
        asm volatile("" : "+r"(weights[i])::"memory");
      }
      mma_begin();
      UNROLL
      for (int key = first; key < end; key += 32) {
        mma(product, weights + key / 8, operands.values(stage, key), key > 0);
      }
    };
    const bool fills_gaps = is_plain && IS_BOUND_BY_ISSUE;
    const int first_keys = SOFTCAP ? KEYS : fills_gaps ? 96 : 64;
    start_product(0, first_keys);
    if (first_keys < KEYS) start_product(first_keys, KEYS);
    mma_commit();
    Scores::Products products;  // the last fence came after all reads of the old scores
    scores.start_mma(products, operands, stage);
    mma_commit();

    // Each kind of scores weighs, and reads the next header, where that counts the fewest cycles.
    const bool reads_early = is_plain && !INTEGER_SCORES;
    const Item& rows = stream.item[item % ITEMS];
    if (!SOFTCAP) sums.weigh(highest);
    if (!(is_plain && HALF_SCORES)) {
      scores.set_factors(rows.factor + row, __int_as_float(header.y), flags & STARTS_ITEM);
    }
    if (reads_early && !SOFTCAP) read_header(n + 1);
    mma_wait<1>();
    pin(product), pin(weights);
    if (SOFTCAP) sums.weigh(highest);
    if (reads_early && SOFTCAP) read_header(n + 1);
    fills_gaps ? sums.add<0, EARLY_SUMS>(product) : sums.add(product);

    if (flags & (STARTS_ITEM | ENDS_STREAM)) {
      const u32 finished = flags & STARTS_ITEM ? item - 1 : item;
      if (n > 0) {
        sums.store_rows(epilogue, stream.item[finished % ITEMS], row);
        stream.items.read(finished);
      } else if (ITEMS > 2) {
        stream.holds_first_queries.arrive_as_warp();
      }
      sums.clear();
    }
    if (!reads_early && !(flags & ENDS_STREAM)) read_header(n + 1);

    mma_wait<0>();
    scores.finish_mma(products, flags & MASKED, stream.key_scales[stage], softcap);
    if (flags & MASKED) hide_keys(scores, rows, stream.step[stage], row, mask);
    stream.steps.read(n++);
    if (fills_gaps) sums.add<EARLY_SUMS>(product);
    scores.find_maxima(highest);
    if (!INTEGER_SCORES && !is_plain) {  // a hidden row times a factor of zero is NaN
      UNROLL
      for (float& logit : highest) logit = fmaxf(logit, NO_LOGIT);
    }
    if (flags & STARTS_ITEM) sums.start_at(highest);
  };

  read_header(0);
  for (;;) {
    const int flags = next_flags();
    run_step(flags, false);
    if (flags & ENDS_STREAM) return;
    // Most steps have no flags, and get a copy of the code without branches, 30 clocks each.
    if (next_flags()) continue;
    do run_step(0, true);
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
