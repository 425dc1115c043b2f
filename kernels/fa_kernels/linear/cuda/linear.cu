// FP8 matmuls of a few rows, at the rate at which memory delivers their weights.
//
// The weights are the MMA's first operand, so that few tokens waste little of it. A block takes
// CHANNELS output channels of one weight, or under an ACTIVATION half as many of a gate and of its
// partner. The SPLITS blocks of a cluster share out the depth, and add up their sums through shared
// memory in a fixed order. So there is no workspace, and results repeat bit for bit. An SM takes in
// only about 32 bytes a clock, so PEERS such sets of blocks, with other channels, share the cluster
// and multicast the inputs.
//
// One warp streams the weights through a ring of stages, and another the inputs. ACROSS warpgroups
// take TILES tiles of 64 channels each, and TURNS such teams take the stages in turn. Hopper's FP8
// accumulator is short, so each 128 of the depth are summed apart, and then added in fp32.
//
// Constants: those of `_constants` in launch.py. With QUANTIZES, every block quantizes the few rows
// for itself, and also takes those of quant/cuda/rows.cuh.

#include "common/cuda/hopper.cuh"
#include "quant/cuda/rows.cuh"

struct Params {
  TensorMap x_map, weight_maps[3];
  const float* x_scale;
  const float* scales[3];
  const Bias* biases[3];
  const Result* residual;
  Result* outs[3];
  i64 x_scale_strides[2], scale_strides[6], bias_strides[3], residual_stride;
  // The quant's, as in quant.cu.
  const Model* x;
  const Model* other;
  const Weight* weight;
  const float* scale_or_bound;
  Model* total;
  i64 x_strides[2], other_strides[2], weight_stride, rows;
  int widths[3], x_box_rows, weights_are_ready, feeds_attention;
  float eps;
};

constexpr int PIECE = 128;  // of the depth
constexpr int ALL_STEPS = (DEPTH + PIECES * PIECE - 1) / (PIECES * PIECE);
constexpr int MOST_PIECES = (ALL_STEPS + SPLITS - 1) / SPLITS * PIECES;  // of one block
constexpr int CLUSTER = PEERS * SPLITS;
constexpr bool GATED = ACTIVATION != NONE;
constexpr int BOX = GATED ? CHANNELS / 2 : CHANNELS;  // the channels of one weight
constexpr int SUMS = TOKENS / 2;                      // a thread's share of a tile
constexpr int PACKED_ROWS = THREADS / LANES;
constexpr int PITCH = CHANNELS + 4;  // spreads the stores of sums over all banks

constexpr int WEIGHT_BYTES = PIECES * CHANNELS * PIECE;
constexpr int INPUT_BYTES = QUANTIZES ? 0 : PIECES * TOKENS * PIECE;

struct Shared {
  union {
    u8 stages[STAGES][WEIGHT_BYTES + INPUT_BYTES];
    float sums[TURNS][TOKENS][PITCH];
  };
  alignas(16) u8 codes[QUANTIZES ? ALL_STEPS * PIECES * PIECE * PACKED_ROWS + 128 : 16];
  float channel_scales[CHANNELS], biases[CHANNELS], token_scales[TOKENS];
  // By piece, for block scales. The weights' are repeated for each 8 channels.
  float x_scales[BY_BLOCK ? MOST_PIECES : 1][TOKENS];
  float weight_scales[BY_BLOCK ? MOST_PIECES : 1][ACROSS * TILES * 8];
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
// A last tile that is not full reads on past its channels, into whatever follows.
static_assert(STAGES * (WEIGHT_BYTES + INPUT_BYTES) - INPUT_BYTES +
                  (ACROSS * TILES * 64 - CHANNELS) * PIECE <=
              SHARED_BYTES);
// A team has to see every phase of the barriers that it waits for.
static_assert(STAGES % TURNS == 0 || STAGES * PIECES >= MOST_PIECES);

// What this block computes.
struct Work {
  int part = 0, first_channel, first_token, tokens, peer, split, first_piece, steps;

  INLINE explicit Work(const Params& p) {
    const int token_tiles = (int(p.rows) + TOKENS - 1) / TOKENS;
    peer = blockIdx.x / SPLITS % PEERS;
    int tile = blockIdx.x / CLUSTER / token_tiles * PEERS + peer;
    // The last cluster may have blocks that lie beyond all widths.
    while (!GATED && part < 2 && tile * BOX >= p.widths[part])
      tile -= (p.widths[part++] + BOX - 1) / BOX;
    first_channel = tile * BOX;
    first_token = blockIdx.x / CLUSTER % token_tiles * TOKENS;
    tokens = min(int(p.rows) - first_token, TOKENS);
    split = blockIdx.x % SPLITS;
    const int first_step = split * ALL_STEPS / SPLITS;
    first_piece = first_step * PIECES;
    steps = (split + 1) * ALL_STEPS / SPLITS - first_step;
  }

  INLINE int column(int step, int piece) const {
    return (first_piece + step * PIECES + piece) * PIECE;
  }

  // Of the block's i-th channel.
  INLINE int part_of(int i) const { return GATED ? i >= BOX : part; }
  INLINE int channel(int i) const { return first_channel + i % BOX; }

  INLINE const Result* residual_at(const Params& p, int token, int i) const {
    return p.residual + (first_token + token) * p.residual_stride + first_channel + i;
  }
};

INLINE void load_weights(const Params& p, Shared& shared, const Work& work) {
  auto for_each_box = [&](int step, auto fetch) {
    UNROLL
    for (int piece = 0; piece < PIECES; piece++) {
      UNROLL
      for (int i = 0; i < CHANNELS; i += BOX) {
        fetch(p.weight_maps[work.part_of(i)], work.column(step, piece), piece * CHANNELS + i);
      }
    }
  };
  // Weights that an earlier kernel may still be writing can only go as far as the L2 cache. More
  // than half a ring of them would hold up that kernel.
  if (!p.weights_are_ready) {
    NO_UNROLL
    for (int step = 0; step < min(work.steps, (STAGES + 1) / 2); step++) {
      for_each_box(step, [&](const TensorMap& map, int column, int) {
        map.prefetch(work.first_channel, column);
      });
    }
    wait_for_earlier_writes();
  }
  const u64 policy = cache_policy<true>();
  NO_UNROLL
  for (int step = 0; step < work.steps; step++) {
    shared.ring.wait_to_write(step);
    Barrier& full = shared.ring.full[step % STAGES];
    full.expect(WEIGHT_BYTES);
    for_each_box(step, [&](const TensorMap& map, int column, int row) {
      full.copy_box(shared.stages[step % STAGES] + row * PIECE, map, work.first_channel, column,
                    policy);
    });
  }
}

// Rows past the last token may hold anything: their results are dropped.
INLINE void load_inputs(const Params& p, Shared& shared, const Work& work) {
  if (!QUANTIZES) p.x_map.prefetch_descriptor();
  const int first_row = work.peer * p.x_box_rows, row = work.first_token + first_row;
  const u16 peers = ((1 << CLUSTER) - 1) / ((1 << SPLITS) - 1) << work.split;
  wait_for_earlier_writes();
  NO_UNROLL
  for (int step = 0; step < work.steps; step++) {
    shared.ring.wait_to_write(step);
    Barrier& full = shared.ring.full[step % STAGES];
    full.expect(QUANTIZES ? 0 : PIECES * PEERS * p.x_box_rows * PIECE);
    UNROLL
    for (int piece = 0; piece < PIECES && !QUANTIZES; piece++) {
      u8* to = shared.stages[step % STAGES] + WEIGHT_BYTES + (piece * TOKENS + first_row) * PIECE;
      if (PEERS > 1) full.multicast_box(to, p.x_map, row, work.column(step, piece), peers);
      else full.copy_box(to, p.x_map, row, work.column(step, piece), cache_policy<false>());
    }
  }
  // Only after the wait: later linears count on that, when they take their weights to be ready.
  // Kernels that overlap keep one split of L1 and shared memory, and decoding needs a large L1.
  if (!p.feeds_attention) let_next_kernel_start();
}

// Leaves the codes in shared memory, with their scales if those are dynamic.
INLINE void quantize_rows(const Params& p, Shared& shared, const Work& work) {
  const float scale_or_bound = HAS_SCALE_OR_BOUND ? __ldg(p.scale_or_bound) : INFINITY;
  Share share(p, 0, blockIdx.x == 0);
  float scale = scale_or_bound;
  if (SCOPE == ROW) {
    scale = dynamic_scale(min_nan(across_threads<LANES>(share.amax(), MaxNan(), 1), scale));
    if (share.column[0] == 0) shared.token_scales[share.row[0]] = scale;
  }
  UNROLL
  for (int r = 0; r < REPEATS; r++) {
    const int row = share.row[r], column = share.column[r];
    if (SCOPE == GROUP) {
      const float amax = across_lanes<1, PIECE / ELEMENTS>(share.amax(r, r + 1), MaxNan());
      scale = dynamic_scale(min_nan(amax, scale_or_bound));
      const u32 piece = column / PIECE - work.first_piece;
      if (column % PIECE == 0 && piece < MOST_PIECES) shared.x_scales[piece][row] = scale;
    }
    const RowScaler scaled(scale);
    UNROLL
    for (float& value : share.values[r]) value = column < DEPTH ? scaled(value) : 0.0f;
    if (column < ALL_STEPS * PIECES * PIECE)
      store<ELEMENTS>((Out*)shared.codes + column * PACKED_ROWS + row * ELEMENTS, share.values[r]);
  }
  fence_for_mma();
}

// Pieces beyond the depth hold zeros, and take the last scale.
INLINE void load_block_scales(const Params& p, Shared& shared, const Work& work) {
  auto fill = [&]<int COUNT>(float (&table)[MOST_PIECES][COUNT], auto address) {
    constexpr int SIZE = MOST_PIECES * COUNT;
    for (int i = threadIdx.x; i < SIZE; i += THREADS) {
      const float* from =
          address(i % COUNT, min(work.first_piece + i / COUNT, (DEPTH - 1) / PIECE));
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(table[0] + i)),
                   "l"(from)
                   : "memory");
    }
  };
  if constexpr (BY_BLOCK) {
    fill((float (&)[MOST_PIECES][ACROSS * TILES * 8]) shared.weight_scales,
         [&](int eighth, int piece) {
           const int part = work.part_of(eighth * 8);
           const int channel = min(work.channel(eighth * 8), p.widths[part] - 1);
           return p.scales[part] + channel / PIECE * p.scale_strides[2 * part] +
                  piece * p.scale_strides[2 * part + 1];
         });
    if (!QUANTIZES)
      fill((float (&)[MOST_PIECES][TOKENS])shared.x_scales, [&](int token, int piece) {
        const int row = work.first_token + min(token, work.tokens - 1);
        return p.x_scale + row * p.x_scale_strides[0] + piece * p.x_scale_strides[1];
      });
  }
}

// What the results need. It is loaded before the sums and stored after them, so nothing waits.
struct Factors {
  float channel_scale = 1.0f, token_scale = 1.0f;
  Bias bias = {};
  static constexpr bool HAS_X_SCALE = !BY_BLOCK && !(QUANTIZES && SCOPE == ROW);

  INLINE Factors(const Params& p, const Work& work) {
    const int i = threadIdx.x, part = work.part_of(i), channel = work.channel(i);
    if (i < CHANNELS && channel < p.widths[part]) {
      if (!BY_BLOCK) channel_scale = p.scales[part][channel * p.scale_strides[2 * part]];
      if (p.biases[part]) bias = p.biases[part][channel * p.bias_strides[part]];
    }
    if (HAS_X_SCALE && i < work.tokens)
      token_scale = p.x_scale[(work.first_token + i) * p.x_scale_strides[0]];
  }

  INLINE void share(Shared& shared) const {
    const int i = threadIdx.x;
    if (i < CHANNELS) shared.channel_scales[i] = channel_scale, shared.biases[i] = to_float(bias);
    if ((HAS_X_SCALE || BY_BLOCK) && i < TOKENS) shared.token_scales[i] = token_scale;
  }
};

// A peer's loads land here too. It may have ended if it has none left.
INLINE void release(Shared& shared, const Work& work, int step) {
  if (PEERS == 1) return shared.ring.read(step);
  __syncwarp();
  const int peer = threadIdx.x % 32;
  if (peer < PEERS && step + STAGES < work.steps)
    shared.ring.empty[step % STAGES].arrive_in_block(peer * SPLITS + work.split);
}

// One thread's sums. Its i-th of a tile is for channel(i) and token(i).
struct Sums {
  float values[TILES][SUMS] = {};
  const int group = uniform(threadIdx.x / 128);
  const int turn = group / ACROSS, first_tile = group % ACROSS * TILES;

  INLINE int channel(int tile, int i) const {
    return (first_tile + tile) * 64 + threadIdx.x / 32 % 4 * 16 + i / 2 % 2 * 8 +
           threadIdx.x % 32 / 4;
  }
  INLINE int token(int i) const { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  // Small MMAs are short beside their latency, so those of BATCH pieces and tiles run together.
  INLINE void add_stage(Shared& shared, const Work& work, int step) {
    constexpr int FITTING = SUMS < 32 ? 32 / SUMS : 1;
    constexpr int BATCH = PIECES * TILES < FITTING ? PIECES * TILES : FITTING;
    static_assert(PIECES * TILES % BATCH == 0);
    const u32 stage = shared_address(shared.stages[step % STAGES]);
    shared.ring.wait_to_read(step);
    UNROLL
    for (int first = 0; first < PIECES * TILES; first += BATCH) {
      float products[BATCH][SUMS];
      UNROLL
      for (auto& product : products) pin(product);
      mma_begin();
      UNROLL
      for (int column = 0; column < PIECE; column += 32) {
        UNROLL
        for (int i = 0; i < BATCH; i++) {
          const int piece = (first + i) / TILES, tile = first_tile + (first + i) % TILES;
          const u64 weights =
              descriptor<PIECE, 64>(stage + (piece * CHANNELS + tile * 64) * PIECE, column);
          const u64 x = QUANTIZES
                            ? packed_descriptor<PACKED_ROWS>(shared_address(shared.codes),
                                                             work.column(step, piece) + column)
                            : descriptor<PIECE, TOKENS>(
                                  stage + WEIGHT_BYTES + piece * TOKENS * PIECE, column);
          mma(products[i], weights, x, column > 0);
        }
      }
      mma_commit();
      mma_wait<0>();
      if (first + BATCH == PIECES * TILES) release(shared, work, step);
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        pin(products[i]);
        add(shared, products[i], step * PIECES + (first + i) / TILES, (first + i) % TILES);
      }
    }
  }

  INLINE void add(const Shared& shared, const float (&product)[SUMS], int piece, int tile) {
    UNROLL
    for (int i = 0; i < SUMS; i++) {
      if constexpr (BY_BLOCK) {
        const float scale =
            shared.weight_scales[piece][channel(tile, i) / 8] * shared.x_scales[piece][token(i)];
        values[tile][i] = fmaf(product[i], scale, values[tile][i]);
      } else {
        values[tile][i] += product[i];
      }
    }
  }

  INLINE void share(Shared& shared) const {
    UNROLL
    for (int tile = 0; tile < TILES; tile++) {
      UNROLL
      for (int i = 0; i < SUMS; i++) {
        if (channel(tile, i) < CHANNELS)
          shared.sums[turn][token(i)][channel(tile, i)] = values[tile][i];
      }
    }
  }
};

// Four neighbouring channels of one token.
struct Results {
  float4 parts[SPLITS][TURNS];

  INLINE void load(const Shared& shared, const Work& work, int token, int channel) {
    UNROLL
    for (int i = 0; i < SPLITS * TURNS; i++) {
      const float* own = &shared.sums[i % TURNS][token][channel];
      parts[i / TURNS][i % TURNS] =
          SPLITS > 1 ? load_from_block(own, work.peer * SPLITS + i / TURNS) : *(const float4*)own;
    }
  }

  INLINE float value(const Shared& shared, int token, int channel, int i) const {
    float sum = (&parts[0][0].x)[i];
    UNROLL
    for (int n = 1; n < SPLITS * TURNS; n++) sum += (&parts[n / TURNS][n % TURNS].x)[i];
    return fmaf(sum * shared.channel_scales[channel + i], shared.token_scales[token],
                shared.biases[channel + i]);
  }
};

INLINE void store_results(const Params& p, const Shared& shared, const Work& work) {
  constexpr int QUADS = BOX / 4, STRIDE = SPLITS * THREADS;
  // As many at a time as hide the latency of another block's memory.
  constexpr int MOST = (TOKENS * QUADS + STRIDE - 1) / STRIDE,
                FITTING = 16 / (SPLITS * TURNS * (1 + GATED));
  constexpr int BATCH = FITTING < 1 ? 1 : MOST < FITTING ? MOST : FITTING > 4 ? 4 : FITTING;
  const int width = p.widths[work.part], items = work.tokens * QUADS;
  for (int first = work.split * THREADS + threadIdx.x; first < items; first += BATCH * STRIDE) {
    Results own[BATCH], partner[BATCH];
    Vector<Result, 4> residuals[BATCH] = {};
    UNROLL
    for (int n = 0; n < BATCH; n++) {
      const int item = min(first + n * STRIDE, items - 1), token = item / QUADS,
                channel = item % QUADS * 4;
      if (!GATED && p.residual && work.first_channel + channel < width)
        residuals[n] = *(const Vector<Result, 4>*)work.residual_at(p, token, channel);
      own[n].load(shared, work, token, channel);
      if (GATED) partner[n].load(shared, work, token, BOX + channel);
    }
    UNROLL
    for (int n = 0; n < BATCH; n++) {
      const int item = first + n * STRIDE, token = item / QUADS, channel = item % QUADS * 4;
      if (item >= items || work.first_channel + channel >= width) continue;
      float values[4];
      UNROLL
      for (int i = 0; i < 4; i++) {
        values[i] = own[n].value(shared, token, channel, i);
        // Both are rounded first, as they would be on their way through memory.
        if (GATED)
          values[i] = activated<ACTIVATION>(rounded_to<Result>(values[i])) *
                      rounded_to<Result>(partner[n].value(shared, token, BOX + channel, i));
        else if (p.residual)
          values[i] = rounded_to<Result>(values[i]) + to_float(residuals[n].at[i]);
      }
      store<4>(
          p.outs[work.part] + i64(work.first_token + token) * width + work.first_channel + channel,
          values);
    }
  }
}

INLINE void multiply(const Params& p, Shared& shared, const Work& work) {
  if (QUANTIZES && HAS_WEIGHT && ALIGNED) {
    for (int i = threadIdx.x * 32; i < DEPTH; i += THREADS * 32) prefetch(p.weight + i);
  }
  wait_for_earlier_writes();
  const Factors factors(p, work);
  load_block_scales(p, shared, work);
  if (QUANTIZES) quantize_rows(p, shared, work);
  if (BY_BLOCK) asm volatile("cp.async.wait_all;" ::: "memory");
  if (QUANTIZES || BY_BLOCK) sync_first<THREADS>();

  Sums sums;
  NO_UNROLL
  for (int step = sums.turn; step < work.steps; step += TURNS) sums.add_stage(shared, work, step);

  factors.share(shared);
  sync_first<THREADS>();  // the sums take the place of the stages
  sums.share(shared);
  if (SPLITS > 1) cluster_arrive(), cluster_wait();
  else sync_first<THREADS>();
  store_results(p, shared, work);
  if (SPLITS > 1) cluster_arrive(), cluster_wait();  // the others may still be reading our sums
}

extern "C" __global__ __launch_bounds__(THREADS + LOADERS, RESIDENT) void linear_kernel(
    const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const Work work(p);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == THREADS) {
    for (int i = 0; i < CHANNELS; i += BOX) p.weight_maps[work.part_of(i)].prefetch_descriptor();
    shared.ring.init(2, 4 * ACROSS * PEERS);
    fence_for_mma();
  }
  if (PEERS > 1) cluster_arrive(), cluster_wait();
  else __syncthreads();
  if (warp >= THREADS / 32) {
    if (LOADERS == 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (is_leader()) {
      if (warp == THREADS / 32) load_weights(p, shared, work);
      else if (warp == THREADS / 32 + 1) load_inputs(p, shared, work);
    }
    if (SPLITS > 1) {
      __syncwarp();
      for (int i = 0; i < 2; i++) cluster_arrive(), cluster_wait();
    }
  } else {
    if (LOADERS == 128) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply(p, shared, work);
  }
}
