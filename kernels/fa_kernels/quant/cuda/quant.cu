// FP8 quantization of [rows, WIDTH], with its producer.
//
// A thread takes REPEATS vectors of ELEMENTS neighbours, which it moves in accesses of up to 16
// bytes and holds in registers between their amax and their cast. Vectors are numbered through
// all rows, ROW_VECTORS to a row, and each LANES threads take LANES * REPEATS of them in a run.
// Where a scale or a norm spans a row, that run is the row. A scale that spans more takes a first
// launch, with FINDS_AMAX, which only leaves partial maxima.
//
// Constants: Weight, WIDTH, ELEMENTS, THREADS, LANES, REPEATS, ROW_VECTORS, ALIGNED, PRODUCER,
// HAS_SCALE_OR_BOUND, HAS_OTHER, HAS_WEIGHT, WEIGHT_OFFSET, ROUNDS, SCOPE, FINDS_AMAX, and those of
// quant/cuda/steps.cuh.

#include "quant/cuda/steps.cuh"

struct Params {
  const Model* x;
  const Model* other;
  const Weight* weight;
  const float* scale_or_bound;  // the static scale, or else an upper bound on the amax
  Model* total;
  Out* codes;
  float* scales;
  float* partials;
  i64 x_strides[2], other_strides[2], weight_stride, rows;
  int blocks_a_scale, partials_a_scale;
  float eps;
};

enum Producer { NONE = -1, RMS_NORM, SILU, GELU, GELU_TANH };  // as in PRODUCERS
enum Scope { STATIC, GROUP, ROW, TWO_PASS };

// Zeros for whatever lies outside the tensor.
template <class T> struct Words {
  Vector<u32, ELEMENTS * sizeof(T) / 4> words = {};

  INLINE void load(const T* row, int column, i64 stride, bool exists) {
    if constexpr (ALIGNED) {
      if (exists) words = *(const decltype(words)*)(row + column);
    } else {
      UNROLL
      for (int i = 0; i < ELEMENTS; i++) {
        if (!exists || column + i >= WIDTH) continue;
        const T value = row[(column + i) * stride];
        if constexpr (same<T, float>) words.at[i] = __float_as_uint(value);
        else words.at[i / 2] |= u32(value.bits) << 16 * (i % 2);
      }
    }
  }

  INLINE float operator[](int i) const {
    if constexpr (same<T, float>) return __uint_as_float(words.at[i]);
    else return i % 2 ? unpack2<T>(words.at[i / 2]).y : unpack2<T>(words.at[i / 2]).x;
  }
};

template <class T> INLINE void store_vector(T* row, int column, const float* values) {
  if constexpr (ALIGNED) {
    store<ELEMENTS>(row + column, values);
  } else {
    UNROLL
    for (int i = 0; i < ELEMENTS; i++) {
      if (column + i < WIDTH) row[column + i] = from_float<T>(values[i]);
    }
  }
}

// Over each COUNT neighbouring threads, which are part of a warp or the whole block. Every call
// in a kernel needs its own `slot`.
template <int COUNT, class Combine>
INLINE float across_threads(float x, Combine combine, int slot) {
  x = across_lanes<1, (COUNT < 32 ? COUNT : 32)>(x, combine);
  if constexpr (COUNT > 32) {
    __shared__ float by_warp[2][32];
    const int lane = threadIdx.x % 32;
    if (lane == 0) by_warp[slot][threadIdx.x / 32] = x;
    __syncthreads();
    x = across_lanes<1, 32>(lane < COUNT / 32 ? by_warp[slot][lane] : 0.0f, combine);
  }
  return x;
}

INLINE float activated(float x) {
  if (PRODUCER == GELU) return 0.5f * x * (1.0f + erff(x * 0.7071067811865476f));
  // (1 + tanh(y)) / 2 = sigmoid(2y)
  const float y = PRODUCER == SILU ? x : 1.5957691216057308f * (x + 0.044715f * x * x * x);
  return __fdividef(x, 1.0f + fast_exp2(y * -LOG2E));
}

INLINE void round_to_model(float (&values)[ELEMENTS]) {
  if constexpr (!same<Model, float>) {
    UNROLL
    for (int i = 0; i < ELEMENTS; i += 2) {
      const float2 pair = unpack2<Model>(pack2<Model>(values[i], values[i + 1]));
      values[i] = pair.x, values[i + 1] = pair.y;
    }
  }
}

// Where a thread's r-th vector of a block lies.
struct Place {
  i64 row;
  int column;
  bool exists;

  INLINE Place(const Params& p, i64 block, int r) {
    const u64 run = block * (THREADS / LANES) + threadIdx.x / LANES;
    const u64 vector = (run * REPEATS + r) * LANES + threadIdx.x % LANES;
    constexpr bool RUN_IS_ROW = ROW_VECTORS == LANES * REPEATS;
    row = RUN_IS_ROW ? run : vector / ROW_VECTORS;
    column = (RUN_IS_ROW ? r * LANES + threadIdx.x % LANES : vector % ROW_VECTORS) * ELEMENTS;
    exists = row < p.rows && column < WIDTH;
  }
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

// One thread's share of a block.
struct Share {
  float values[REPEATS][ELEMENTS];
  i64 row[REPEATS];
  int column[REPEATS];
  bool exists[REPEATS];

  INLINE Share(const Params& p, i64 block) {
    Words<Model> x[REPEATS], other[REPEATS];
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      const Place at(p, block, r);
      row[r] = at.row, column[r] = at.column, exists[r] = at.exists;
      x[r].load(p.x + row[r] * p.x_strides[0], column[r], p.x_strides[1], exists[r]);
      if (HAS_OTHER)
        other[r].load(p.other + row[r] * p.other_strides[0], column[r], p.other_strides[1],
                      exists[r]);
    }
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      UNROLL
      for (int i = 0; i < ELEMENTS; i++) {
        float& value = values[r][i] = PRODUCER > RMS_NORM ? activated(x[r][i]) : x[r][i];
        if (HAS_OTHER) value = PRODUCER == RMS_NORM ? value + other[r][i] : value * other[r][i];
      }
    }
    if (PRODUCER == RMS_NORM) normalize(p);
    UNROLL
    for (int r = 0; r < REPEATS && ROUNDS; r++) round_to_model(values[r]);
  }

  INLINE void normalize(const Params& p) {
    Words<Weight> weight[REPEATS];
    float squares = 0.0f;
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      if (HAS_WEIGHT) weight[r].load(p.weight, column[r], p.weight_stride, exists[r]);
      if (HAS_OTHER) round_to_model(values[r]);
      if (HAS_OTHER && !FINDS_AMAX && exists[r])
        store_vector(p.total + row[r] * WIDTH, column[r], values[r]);
      UNROLL
      for (float value : values[r]) squares = fmaf(value, value, squares);
    }
    const float mean = across_threads<LANES>(squares, Sum(), 0) * (1.0f / WIDTH);
    const float factor = row[0] < p.rows ? rsqrtf(mean + p.eps) : 0.0f;
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      UNROLL
      for (int i = 0; i < ELEMENTS; i++) {
        values[r][i] *= factor;
        if (HAS_WEIGHT) values[r][i] *= WEIGHT_OFFSET ? weight[r][i] + WEIGHT_OFFSET : weight[r][i];
      }
    }
  }

  INLINE float amax(int first = 0, int end = REPEATS) const {
    float largest = 0.0f;
    UNROLL
    for (int r = first; r < end; r++) {
      UNROLL
      for (float value : values[r]) largest = max_nan(largest, fabsf(value));
    }
    return largest;
  }
};

INLINE void find_amax(const Params& p) {
  const i64 first = i64(blockIdx.x / p.partials_a_scale) * p.blocks_a_scale;
  float amax = 0.0f;
  for (int block = blockIdx.x % p.partials_a_scale; block < p.blocks_a_scale;
       block += p.partials_a_scale) {
    amax = max_nan(amax, Share(p, first + block).amax());
    if (PRODUCER == RMS_NORM) __syncthreads();  // the next block uses the same slot
  }
  amax = across_threads<THREADS>(amax, MaxNan(), 1);
  if (threadIdx.x == 0) p.partials[blockIdx.x] = amax;
}

extern "C" __global__ __launch_bounds__(THREADS) void quant_kernel(
    const __grid_constant__ Params p) {
  prefetch_input(p);
  wait_for_earlier_kernels();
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
  Share share(p, block);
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
    const Scaler<HAS_SCALE_OR_BOUND || QUANT_HAS_SCALE_MAX> scaled(scale);
    UNROLL
    for (float& value : share.values[r]) value = scaled(value);
    if (share.exists[r]) store_vector(p.codes + start, share.column[r], share.values[r]);
  }
}
