// Loads the rows of a quant into a block's first THREADS threads, and applies their producer.
//
// A thread takes REPEATS vectors of ELEMENTS neighbours, which it moves in accesses of up to 16
// bytes and holds in registers between their amax and their cast. Vectors are numbered through
// all rows, ROW_VECTORS to a row, and each LANES threads take LANES * REPEATS of them in a run.
// Where a scale or a norm spans a row, that run is the row.
//
// Constants: those of `row_constants`. `Params` needs the fields of `row_params`, and for a
// gate, a shift, a weight BY_RUN, a PREFIX or rows in pieces of CHUNK those that quant.cu adds.
#pragma once

#include "quant/cuda/producers.cuh"
#include "quant/cuda/steps.cuh"

constexpr bool NORMS = PRODUCER == RMS_NORM || PRODUCER == LAYER_NORM;
constexpr bool MODULATES = BY_RUN || HAS_SHIFT;

enum ByRun { WEIGHT, GATE, SHIFT };

enum Scope { STATIC, GROUP, ROW, TWO_PASS };

// Zeros for whatever lies outside the tensor.
template <class T> struct Words {
  Vector<u32, ELEMENTS * sizeof(T) / 4> words = {};

  INLINE void load(const T* row, int column, i64 stride, bool exists, int width = WIDTH) {
    if constexpr (ALIGNED) {
      if (exists) words = *(const decltype(words)*)(row + column);
    } else {
      UNROLL
      for (int i = 0; i < ELEMENTS; i++) {
        if (!exists || column + i >= width) continue;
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

// Over each COUNT neighbouring threads, which are part of a warp or whole warps. Every call in a
// kernel needs its own `slot`.
template <int COUNT, class Combine>
INLINE float across_threads(float x, Combine combine, int slot) {
  x = across_lanes<1, (COUNT < 32 ? COUNT : 32)>(x, combine);
  if constexpr (COUNT > 32) {
    __shared__ float by_warp[2][32];
    const int lane = threadIdx.x % 32;
    if (lane == 0) by_warp[slot][threadIdx.x / 32] = x;
    sync_first<THREADS>();
    const int first = COUNT == THREADS ? 0 : threadIdx.x / COUNT * (COUNT / 32);
    x = across_lanes<1, 32>(lane < COUNT / 32 ? by_warp[slot][first + lane] : 0.0f, combine);
  }
  return x;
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

  template <class Params> INLINE Place(const Params& p, i64 block, int r) {
    const u64 run = block * (THREADS / LANES) + threadIdx.x / LANES;
    const u64 vector = (run * REPEATS + r) * LANES + threadIdx.x % LANES;
    constexpr bool RUN_IS_ROW = ROW_VECTORS == LANES * REPEATS;
    row = RUN_IS_ROW ? run : vector / ROW_VECTORS;
    column = (RUN_IS_ROW ? r * LANES + threadIdx.x % LANES : vector % ROW_VECTORS) * ELEMENTS;
    exists = row < p.rows && column < WIDTH;
  }
};

// One thread's share of a block.
struct Share {
  float values[REPEATS][ELEMENTS];
  i64 row[REPEATS];
  int column[REPEATS];
  bool exists[REPEATS];

  template <class Params> INLINE Share(const Params& p, i64 block, bool stores_total) {
    Words<Model> x[REPEATS], other[REPEATS];
    Words<Gate> gate[REPEATS];
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      const Place at(p, block, r);
      row[r] = at.row, column[r] = at.column, exists[r] = at.exists;
      const int own = column[r] - PREFIX;
      const bool is_own = exists[r] && !in_prefix(r);
      if constexpr (CHUNK > 0) {
        load_from_chunk(x[r], p, p.x, p.chunk_strides, r);
        if (HAS_OTHER) load_from_chunk(other[r], p, p.other, p.chunk_strides + 4, r);
      } else {
        x[r].load(p.x + row[r] * p.x_strides[0], own, p.x_strides[1], is_own, WIDTH - PREFIX);
        if (HAS_OTHER) {
          const Model* from = p.other + row[r] * p.other_strides[0];
          other[r].load(from, own, p.other_strides[1], is_own, WIDTH - PREFIX);
        }
      }
      if constexpr (PREFIX > 0) {
        const Model* from = p.prefix + row[r] * p.prefix_strides[0];
        x[r].load(from, column[r], p.prefix_strides[1], exists[r] && in_prefix(r));
      }
      if constexpr (HAS_GATE) load_by_run(gate[r], p, p.gate, GATE, r);
    }
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      UNROLL
      for (int i = 0; i < ELEMENTS; i++) {
        float& value = values[r][i] = x[r][i];
        if (NORMS && HAS_OTHER) value += HAS_GATE ? other[r][i] * gate[r][i] : other[r][i];
        if (PRODUCER < SILU || in_prefix(r)) continue;
        value = activated<PRODUCER>(value);
        if (HAS_OTHER) value *= other[r][i];
        // The one activation that does not keep the zeros outside the tensor.
        const bool is_inside = exists[r] && (ALIGNED || column[r] + i < WIDTH);
        if (PRODUCER == SIGMOID && !HAS_OTHER && !is_inside) value = 0.0f;
      }
    }
    if (NORMS) normalize(p, stores_total);
    UNROLL
    for (int r = 0; r < REPEATS && ROUNDS; r++) round_to_model(values[r]);
  }

  INLINE bool in_prefix(int r) const { return PREFIX > 0 && column[r] < PREFIX; }

  // From [outer, inner, chunks, CHUNK], with these four strides.
  template <class Params> INLINE void load_from_chunk(Words<Model>& to, const Params& p,
                                                      const Model* from, const i64* strides,
                                                      int r) const {
    constexpr u32 SIZE = CHUNK > 0 ? CHUNK : 1;
    const u32 outer = u32(row[r]) / p.inner, inner = u32(row[r]) - outer * p.inner;
    from += outer * strides[0] + inner * strides[1] + column[r] / SIZE * strides[2];
    to.load(from, column[r] % SIZE, strides[3], exists[r], SIZE);
  }

  template <class T, class Params>
  INLINE void load_by_run(Words<T>& to, const Params& p, const T* from, ByRun which, int r) const {
    const i64* steps = p.steps_by_run + 3 * which;
    to.load(from + u32(row[r]) / u32(steps[0]) * steps[1], column[r], steps[2], exists[r]);
  }

  // Ahead of the squares, or a large mean would cancel their digits.
  INLINE void subtract_mean() {
    float sum = 0.0f;
    UNROLL
    for (int i = 0; i < REPEATS * ELEMENTS; i++) sum += values[i / ELEMENTS][i % ELEMENTS];
    const float mean = across_threads<LANES>(sum, Sum(), 1) * (1.0f / WIDTH);
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      UNROLL
      for (int i = 0; i < ELEMENTS; i++) {
        values[r][i] -= column[r] + (ALIGNED ? 0 : i) < WIDTH ? mean : 0.0f;
      }
    }
  }

  template <class Params> INLINE void normalize(const Params& p, bool stores_total) {
    Words<Weight> weight[REPEATS];
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      if (HAS_WEIGHT && !MODULATES) weight[r].load(p.weight, column[r], p.weight_stride, exists[r]);
      if (HAS_OTHER) round_to_model(values[r]);
      if (HAS_OTHER && stores_total && exists[r])
        store_vector(p.total + row[r] * WIDTH, column[r], values[r]);
    }
    if (PRODUCER == LAYER_NORM) subtract_mean();
    float squares = 0.0f;
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      UNROLL
      for (float value : values[r]) squares = fmaf(value, value, squares);
    }
    const float mean = across_threads<LANES>(squares, Sum(), 0) * (1.0f / WIDTH);
    const float factor = row[0] < p.rows ? rsqrtf(mean + p.eps) : 0.0f;
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      // Only now: held through the sums, these would leave registers for too few rows at a time.
      Words<Shift> shift;
      if constexpr (HAS_WEIGHT && MODULATES) load_by_run(weight[r], p, p.weight, WEIGHT, r);
      if constexpr (HAS_SHIFT) load_by_run(shift, p, p.shift, SHIFT, r);
      UNROLL
      for (int i = 0; i < ELEMENTS; i++) {
        values[r][i] *= factor;
        if (HAS_WEIGHT) values[r][i] *= WEIGHT_OFFSET ? weight[r][i] + WEIGHT_OFFSET : weight[r][i];
        if (HAS_SHIFT) values[r][i] += shift[i];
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
