// FP8 matmuls of many rows, which sum the whole depth in the MMA's short accumulator.
//
// A block is persistent, and works through tiles of TOKENS x CHANNELS, where a gate and its partner
// have half of the channels each. The two blocks of a cluster take neighbouring tokens, and each
// loads half of the weights for both. Two warpgroups multiply 64 tokens each.
//
// A finished tile waits in registers, rounded, and is stored during the steps of the next.
// So a bias, an activation and a residual take little time from the MMAs.
//
// Constants: Result, Bias, DEPTH, ACTIVATION, SHARED_BYTES.

#include "common/cuda/hopper.cuh"
#include "quant/cuda/producers.cuh"

struct Params {
  TensorMap x_map, weight_maps[3];
  const float* x_scale;
  const float* scales[3];
  const Bias* biases[3];
  const Result* residual;
  Result* outs[3];
  i64 x_scale_stride, scale_strides[3], bias_strides[3], residual_stride;
  int widths[3], rows, token_tiles, channel_tiles;
};

constexpr int TOKENS = 128, CHANNELS = 256, PIECE = 128, STAGES = 4, PEERS = 2, BAND = 11;
constexpr int STEPS = (DEPTH + PIECE - 1) / PIECE, WARPS = 8;
constexpr bool GATED = ACTIVATION != NONE;
constexpr int BOX = CHANNELS / PEERS, WIDTH = GATED ? BOX : CHANNELS;  // of a tile's results
// A step activates a part of the tile before, or stores one chunk of its channels.
constexpr int CHUNK = 64, CHUNKS = WIDTH / CHUNK, ACTIVATING = GATED ? 4 : 0;
constexpr int CHORES = ACTIVATING + CHUNKS;
static_assert(STEPS > CHORES && sizeof(Result) == 2);

// Where a tile's results go, and how many of its tokens and channels exist.
struct alignas(16) Place {
  Result* out;
  const Result* residual;
  int width, tokens, channels;
};

// What the multiplying warps need to know of a tile.
struct Epilogue {
  float4 channels[CHANNELS / 2];  // two scales, and two biases
  float token_scales[TOKENS];
  Place place;
};

struct Shared {
  u8 x[STAGES][TOKENS * PIECE], weights[STAGES][CHANNELS * PIECE];
  uint4 chunks[WARPS][16][CHUNK / 8 + 1];  // the extra vector spreads 8 tokens over all banks
  Epilogue epilogues[2];
  Ring<STAGES> steps;
  Ring<2> tiles;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Clusters go through the channels for BAND rows of tiles, whose inputs stay in the L2 cache.
// 66 clusters then take 6 whole columns at a time, so a band fetches each weight once.
struct Tile {
  int part = 0, first_token, first_channel;

  // The block's n-th.
  INLINE Tile(const Params& p, u32 n) {
    const u32 index = (n * gridDim.x + blockIdx.x) / PEERS, per_band = BAND * p.channel_tiles;
    const u32 first = index / per_band * BAND, band = min(BAND, p.token_tiles - first);
    first_token = ((first + index % per_band % band) * PEERS + blockIdx.x % PEERS) * TOKENS;
    first_channel = index % per_band / band * WIDTH;
    while (!GATED && first_channel >= p.widths[part])
      first_channel -= (p.widths[part++] + WIDTH - 1) / WIDTH * WIDTH;
  }

  // Of the tile's i-th row of weights.
  INLINE int part_of(int i) const { return GATED ? i / BOX : part; }
  INLINE int channel(int i) const { return first_channel + i % WIDTH; }
};

INLINE bool has_tile(const Params& p, u32 n) {
  return (n * gridDim.x + blockIdx.x) / PEERS < p.token_tiles * p.channel_tiles;
}

INLINE void load_operands(const Params& p, Shared& shared) {
  const int own = blockIdx.x % PEERS * BOX;
  for (u32 n = 0; has_tile(p, n); n++) {
    const Tile tile(p, n);
    NO_UNROLL
    for (int step = 0; step < STEPS; step++) {
      const u32 use = n * STEPS + step, stage = use % STAGES;
      shared.steps.wait_to_write(use);
      Barrier& full = shared.steps.full[stage];
      full.expect((TOKENS + CHANNELS) * PIECE);
      full.copy_box(shared.x[stage], p.x_map, tile.first_token, step * PIECE,
                    cache_policy<false>());
      full.multicast_box(shared.weights[stage] + own * PIECE, p.weight_maps[tile.part_of(own)],
                         tile.channel(own), step * PIECE, (1 << PEERS) - 1);
    }
  }
}

// Tokens and channels past the end repeat the last.
INLINE void load_epilogues(const Params& p, Shared& shared) {
  for (u32 n = 0; has_tile(p, n); n++) {
    const Tile tile(p, n);
    shared.tiles.wait_to_write(n);
    Epilogue& epilogue = shared.epilogues[n % 2];
    NO_UNROLL
    for (int i = threadIdx.x % 32; i < CHANNELS; i += 32) {
      const int part = tile.part_of(i), channel = min(tile.channel(i), p.widths[part] - 1);
      float* pair = (float*)&epilogue.channels[i / 2] + i % 2;
      pair[0] = p.scales[part][channel * p.scale_strides[part]];
      pair[2] = p.biases[part] ? to_float(p.biases[part][channel * p.bias_strides[part]]) : 0.0f;
      const int token = min(tile.first_token + i, p.rows - 1);
      if (i < TOKENS) epilogue.token_scales[i] = p.x_scale[token * p.x_scale_stride];
    }
    const int width = p.widths[tile.part];
    if (is_leader()) {
      epilogue.place = {p.outs[tile.part] + i64(tile.first_token) * width + tile.first_channel,
                        p.residual + tile.first_token * p.residual_stride + tile.first_channel,
                        width, p.rows - tile.first_token, width - tile.first_channel};
    }
    shared.tiles.written(n);
  }
}

// A warp's 16 tokens of a tile. Word i holds two channels of the 8 from i / 2 * 8 on, for the
// token lane / 4 + i % 2 * 8.
struct Results {
  u32 pairs[CHANNELS / 4] = {};
  uint4 residuals[4] = {};
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;

  INLINE void take(const float (&sums)[CHANNELS / 2], const Epilogue& epilogue) {
    const float* scales = epilogue.token_scales + 16 * warp + lane / 4;
    const float token_scales[2] = {scales[0], scales[8]};
    UNROLL
    for (int i = 0; i < CHANNELS / 4; i++) {
      const float4 two = epilogue.channels[i / 2 * 4 + lane % 4];
      pairs[i] = pack2<Result>(fmaf(sums[2 * i] * two.x, token_scales[i % 2], two.z),
                               fmaf(sums[2 * i + 1] * two.y, token_scales[i % 2], two.w));
    }
  }

  INLINE void activate(int part) {
    constexpr int COUNT = BOX / 4 / (GATED ? ACTIVATING : 1);
    UNROLL
    for (int i = part * COUNT; i < (part + 1) * COUNT; i++) {
      const float2 gate = unpack2<Result>(pairs[i]), up = unpack2<Result>(pairs[BOX / 4 + i]);
      pairs[i] =
          pack2<Result>(activated<ACTIVATION>(gate.x) * up.x, activated<ACTIVATION>(gate.y) * up.y);
      asm volatile("" : "+r"(pairs[i])::"memory");
    }
  }

  // In memory, a lane has 8 channels of every fourth token.
  template <class T, class Visit>
  INLINE void for_each_vector(const Place& place, T* first, i64 stride, int chunk, Visit visit) {
    const int token = 16 * warp + lane / 8, channel = chunk * CHUNK + lane % 8 * 8;
    const int tokens = channel < place.channels ? place.tokens : 0;
    first += token * stride + channel;
    UNROLL
    for (int i = 0; i < 4; i++) visit(i, first + 4 * i * stride, token + 4 * i < tokens);
  }

  INLINE void load_residuals(const Params& p, const Place place, int chunk) {
    if (GATED || !p.residual) return;
    for_each_vector(place, place.residual, p.residual_stride, chunk,
                    [&](int i, const Result* from, bool exists) {
                      if (exists) residuals[i] = __ldcs((const uint4*)from);
                    });
  }

  INLINE void store(const Params& p, const Place& place, Shared& shared, int chunk) {
    auto& staged = shared.chunks[warp];
    __syncwarp();
    UNROLL
    for (int i = 0; i < CHUNK / 4; i += 4) {
      store_matrices(shared_address(&staged[lane % 16][i / 2 + lane / 16]),
                     pairs + chunk * CHUNK / 4 + i);
    }
    __syncwarp();
    uint4 words[4];
    UNROLL
    for (int i = 0; i < 4; i++) words[i] = staged[4 * i + lane / 8][lane % 8];
    if (!GATED && p.residual) {
      UNROLL
      for (int i = 0; i < 4; i++) {
        const uint4 a = words[i], b = residuals[i];
        words[i] = {add2<Result>(a.x, b.x), add2<Result>(a.y, b.y), add2<Result>(a.z, b.z),
                    add2<Result>(a.w, b.w)};
      }
    }
    for_each_vector(place, place.out, place.width, chunk, [&](int i, Result* to, bool exists) {
      __builtin_assume(__isGlobal(to));
      if (exists) *(uint4*)to = words[i];
    });
  }

  // Of the block's n-th tile.
  INLINE void do_chore(const Params& p, Shared& shared, u32 n, int chore) {
    if (chore < ACTIVATING) return activate(chore);
    const Place place = shared.epilogues[n % 2].place;
    store(p, place, shared, chore - ACTIVATING);
    if (chore + 1 < CHORES) load_residuals(p, place, chore + 1);
    else shared.tiles.read(n);
  }
};

INLINE void multiply(const Params& p, Shared& shared) {
  float sums[CHANNELS / 2];
  Results results;
  const auto release = [&](u32 use) {
    if (results.lane < PEERS) shared.steps.empty[use % STAGES].arrive_in_block(results.lane);
  };
  const auto run_step = [&](u32 use, bool is_first) {
    const u32 x = shared_address(shared.x[use % STAGES]) + results.warp / 4 * 64 * PIECE;
    const u32 weights = shared_address(shared.weights[use % STAGES]);
    shared.steps.wait_to_read(use);
    mma_begin();
    UNROLL
    for (int column = 0; column < PIECE; column += 32) {
      mma(sums, descriptor<PIECE, 64>(x, column), descriptor<PIECE, CHANNELS>(weights, column),
          !is_first || column > 0);
    }
    mma_commit();
    if (!is_first) mma_wait<1>(), release(use - 1);
  };
  u32 n = 0;
  do {
    u32 use = n * STEPS;
    run_step(use++, true);
    if (n > 0) results.load_residuals(p, shared.epilogues[(n - 1) % 2].place, 0);
    // A chore has to end before this step's MMAs do. Steps between them hide a residual's latency.
    constexpr int BETWEEN = (STEPS - 1) / CHORES - (STEPS > 2 * CHORES);
    UNROLL
    for (int chore = 0; chore < CHORES; chore++) {
      NO_UNROLL
      for (int step = 0; step < BETWEEN; step++) run_step(use++, false);
      if (n > 0) results.do_chore(p, shared, n - 1, chore);
    }
    NO_UNROLL
    for (int step = 1 + CHORES * BETWEEN; step < STEPS; step++) run_step(use++, false);
    shared.tiles.wait_to_read(n);
    mma_wait<0>();
    pin(sums);
    release(use - 1);
    results.take(sums, shared.epilogues[n % 2]);
  } while (has_tile(p, ++n));
  results.load_residuals(p, shared.epilogues[(n - 1) % 2].place, 0);
  UNROLL
  for (int chore = 0; chore < CHORES; chore++) results.do_chore(p, shared, n - 1, chore);
}

extern "C" __global__ __launch_bounds__(32 * WARPS + 128,
                                        1) void gemm_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.steps.init(1, WARPS * PEERS), shared.tiles.init(1, WARPS);
    fence_for_mma();
  }
  cluster_arrive(), cluster_wait();
  wait_for_earlier_kernels();
  if (warp >= WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == WARPS + 1) load_epilogues(p, shared);
    else if (warp == WARPS && is_leader()) load_operands(p, shared);
    __syncwarp();
    cluster_arrive(), cluster_wait();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply(p, shared);
    cluster_arrive(), cluster_wait();  // the peer may still be arriving at our barriers
  }
}
