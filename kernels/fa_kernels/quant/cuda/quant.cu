// FP8 quantization of [rows, WIDTH], with its producer.
//
// quant/cuda/rows.cuh says how threads share the rows. A scale that spans more than a block holds
// takes a first launch, with FINDS_AMAX, which only leaves partial maxima.
//
// Constants: FINDS_AMAX, and those of quant/cuda/rows.cuh.

#include "quant/cuda/rows.cuh"

struct Params {
  const Model* x;
  const Model* other;
  const Weight* weight;
  const Gate* gate;
  const Shift* shift;
  const Model* prefix;
  const float* scale_or_bound;  // the static scale, or else an upper bound on the amax
  Model* total;
  Out* codes;
  float* scales;
  float* partials;
  i64 x_strides[2], other_strides[2], prefix_strides[2], steps_by_run[9], weight_stride, rows;
  int blocks_a_scale, partials_a_scale;
  float eps;
  int inner;
  i64 chunk_strides[8];  // of x, and of other
};

// The first blocks start while the kernel before them drains. A line that it has yet to write is
// safe to fetch, since all writes go through the L2 cache. Static scales and producers lose by it.
INLINE void prefetch_input(const Params& p) {
  constexpr bool GAINS = ALIGNED && PRODUCER == NONE && (SCOPE == GROUP || SCOPE == ROW);
  if (!GAINS || blockIdx.x >= 1024) return;
  UNROLL
  for (int r = 0; r < REPEATS; r++) {
    const Place at(p, blockIdx.x, r);
    if (at.exists) prefetch(p.x + at.row * p.x_strides[0] + at.column);
  }
}

INLINE void find_amax(const Params& p) {
  const i64 first = i64(blockIdx.x / p.partials_a_scale) * p.blocks_a_scale;
  float amax = 0.0f;
  for (int block = blockIdx.x % p.partials_a_scale; block < p.blocks_a_scale;
       block += p.partials_a_scale) {
    amax = max_nan(amax, Share(p, first + block, false).amax());
    if (NORMS) __syncthreads();  // the next block uses the same slots
  }
  amax = across_threads<THREADS>(amax, MaxNan(), 1);
  if (threadIdx.x == 0) p.partials[blockIdx.x] = amax;
}

// Left to itself, ptxas saves registers here by starting the loads one after another.
constexpr int LEAST_BLOCKS = PRODUCER >= SILU && HAS_OTHER ? 1024 / THREADS : 0;

extern "C" __global__ __launch_bounds__(THREADS, LEAST_BLOCKS) void quant_kernel(
    const __grid_constant__ Params p) {
  let_next_kernel_start();  // a matmul can load its weights all the while
  prefetch_input(p);
  wait_for_earlier_writes();
  if constexpr (FINDS_AMAX) return find_amax(p);

  // What the first launch read last is still in the cache.
  const u32 block = SCOPE == TWO_PASS ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const float scale_or_bound =
      HAS_SCALE_OR_BOUND ? read_or(p.scale_or_bound, 0, INFINITY) : INFINITY;
  float amax = 0.0f;
  const u32 index = SCOPE == TWO_PASS ? block / p.blocks_a_scale : 0;
  for (int i = threadIdx.x; SCOPE == TWO_PASS && i < p.partials_a_scale; i += THREADS) {
    amax = max_nan(amax, p.partials[i64(index) * p.partials_a_scale + i]);
  }
  Share share(p, block, true);
  if (SCOPE == TWO_PASS) amax = across_threads<THREADS>(amax, MaxNan(), 1);
  if (SCOPE == ROW) amax = across_threads<LANES>(share.amax(), MaxNan(), 1);
  float scale = SCOPE == STATIC ? scale_or_bound : dynamic_scale(min_nan(amax, scale_or_bound));
  if (SCOPE == TWO_PASS && block % p.blocks_a_scale == 0 && threadIdx.x == 0)
    p.scales[index] = scale;
  if (SCOPE == ROW && share.column[0] == 0 && share.exists[0]) p.scales[share.row[0]] = scale;

  UNROLL
  for (int r = 0; r < REPEATS; r++) {
    const i64 start = share.row[r] * WIDTH;
    if (SCOPE == GROUP) {
      amax = across_lanes<1, QUANT_GROUP / ELEMENTS>(share.amax(r, r + 1), MaxNan());
      scale = dynamic_scale(min_nan(amax, scale_or_bound));
      if (share.exists[r] && share.column[r] % QUANT_GROUP == 0) {
        p.scales[(start + share.column[r]) / QUANT_GROUP] = scale;
      }
    }
    const RowScaler scaled(scale);
    UNROLL
    for (float& value : share.values[r]) value = scaled(value);
    if (share.exists[r]) store_vector(p.codes + start, share.column[r], share.values[r]);
  }
}
