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
constexpr bool IS_16_BIT = sizeof(Model) == 2 && (ROUNDS || PRODUCER == NONE);  // what is quantized

using RowScaler = Scaler<HAS_SCALE_OR_BOUND || QUANT_HAS_SCALE_MAX, IS_16_BIT>;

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
    if (sizeof(T) > 1) asm("" : "+r"(column));  // or NVRTC may store single words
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
  const auto across_warp = [&](float own) {
    // Magnitudes are in the order of their bits, with NaN on top.
    if (!same<Combine, MaxNan>) return across_lanes<1, 32>(own, combine);
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(own)));
  };
  if constexpr (COUNT < 32) return across_lanes<1, COUNT>(x, combine);
  x = across_warp(x);
  if constexpr (COUNT > 32) {
    constexpr int WARPS = COUNT / 32;
    __shared__ __align__(16) float by_warp[2][32];
    const int lane = threadIdx.x % 32;
    if (lane == 0) by_warp[slot][threadIdx.x / 32] = x;
    sync_first<THREADS>();
    const float* all = by_warp[slot] + (COUNT == THREADS ? 0 : threadIdx.x / COUNT * WARPS);
    if (WARPS > 8) return across_warp(lane < WARPS ? all[lane] : 0.0f);
    x = all[0];
    UNROLL
    for (int i = 1; i < WARPS; i++) x = combine(x, all[i]);
  }
  return x;
}

INLINE Words<Model> round_to_model(float (&values)[ELEMENTS]) {
  Words<Model> rounded;
  if constexpr (!same<Model, float>) {
    UNROLL
    for (int i = 0; i < ELEMENTS; i += 2) {
      rounded.words.at[i / 2] = pack2<Model>(values[i], values[i + 1]);
      values[i] = rounded[i], values[i + 1] = rounded[i + 1];
    }
  }
  return rounded;
}

// The weight, gate or shift of a run of rows.
template <class T> struct Run {
  const T* first;
  i64 stride;
};

// Where a thread's r-th vector of a block lies.
struct Place {
  i64 row;
  int column;
  bool has_column, exists;

  template <class Params> INLINE Place(const Params& p, i64 block, int r) {
    constexpr bool RUN_IS_ROW = ROW_VECTORS == LANES * REPEATS, RUN_IS_BLOCK = THREADS == LANES;
    const u32 lane = RUN_IS_BLOCK ? threadIdx.x : threadIdx.x % LANES;
    const u64 run = RUN_IS_BLOCK ? block : block * (THREADS / LANES) + threadIdx.x / LANES;
    const u64 vector = (run * REPEATS + r) * LANES + lane;
    row = RUN_IS_ROW ? run : vector / ROW_VECTORS;
    column = (RUN_IS_ROW ? r * LANES + lane : vector % ROW_VECTORS) * ELEMENTS;
    // What is known here spares the loads their zeros, which are a tenth of a norm's instructions.
    const bool has_row = (RUN_IS_ROW && RUN_IS_BLOCK) || row < p.rows;
    has_column = (RUN_IS_ROW && (r + 1) * LANES * ELEMENTS <= WIDTH) || column < WIDTH;
    exists = has_row && has_column;
  }
};

// One thread's share of a block.
struct Share {
  float values[REPEATS][ELEMENTS];
  Words<Model> rounded[REPEATS];  // the same values, if IS_16_BIT
  i64 row[REPEATS];
  int column[REPEATS];
  bool has_column[REPEATS], exists[REPEATS];

  template <class Params> INLINE Share(const Params& p, i64 block, bool stores_total) {
    Words<Model> x[REPEATS], other[REPEATS];
    Words<Gate> gate[REPEATS];
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      const Place at(p, block, r);
      row[r] = at.row, column[r] = at.column, has_column[r] = at.has_column, exists[r] = at.exists;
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
    }
    if constexpr (HAS_GATE) {
      const Run<Gate> gates = run_of(p, p.gate, GATE);
      UNROLL
      for (int r = 0; r < REPEATS; r++) load(gate[r], gates, r);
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
    for (int r = 0; r < REPEATS; r++) rounded[r] = ROUNDS ? round_to_model(values[r]) : x[r];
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

  // Only under a norm, so all of a thread's vectors lie in one row. Most often there is one run.
  template <class T, class Params>
  INLINE Run<T> run_of(const Params& p, const T* all, ByRun which) const {
    const i64* steps = p.steps_by_run + 3 * which;
    return {steps[1] ? all + u32(row[0]) / u32(steps[0]) * steps[1] : all, steps[2]};
  }

  template <class T> INLINE void load(Words<T>& to, Run<T> run, int r) const {
    to.load(run.first, column[r], run.stride, exists[r]);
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
        values[r][i] -= (ALIGNED ? has_column[r] : column[r] + i < WIDTH) ? mean : 0.0f;
      }
    }
  }

  template <class Params> INLINE void normalize(const Params& p, bool stores_total) {
    Run<Weight> weights = {p.weight, p.weight_stride};
    Run<Shift> shifts;
    if constexpr (HAS_WEIGHT && MODULATES) weights = run_of(p, p.weight, WEIGHT);
    if constexpr (HAS_SHIFT) shifts = run_of(p, p.shift, SHIFT);
    Words<Weight> weight[REPEATS];
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      if (HAS_WEIGHT && !MODULATES) load(weight[r], weights, r);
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
    const float factor = exists[0] ? rsqrtf(mean + p.eps) : 0.0f;
    UNROLL
    for (int r = 0; r < REPEATS; r++) {
      // Only now: held through the sums, these would leave registers for too few rows at a time.
      Words<Shift> shift;
      if (HAS_WEIGHT && MODULATES) load(weight[r], weights, r);
      if (HAS_SHIFT) load(shift, shifts, r);
      UNROLL
      for (int i = 0; i < ELEMENTS; i++) {
        values[r][i] *= factor;
        if (HAS_WEIGHT) values[r][i] *= WEIGHT_OFFSET ? weight[r][i] + WEIGHT_OFFSET : weight[r][i];
        if (HAS_SHIFT) values[r][i] += shift[i];
      }
    }
  }

  INLINE float amax(int first = 0, int end = REPEATS) const {
    if constexpr (IS_16_BIT) {
      u32 both = 0;
      UNROLL
      for (int r = first; r < end; r++) {
        UNROLL
        for (u32 pair : rounded[r].words.at) both = larger_magnitudes<Model>(both, pair);
      }
      return max_nan(fabsf(unpack2<Model>(both).x), fabsf(unpack2<Model>(both).y));
    }
    float largest = 0.0f;
    UNROLL
    for (int r = first; r < end; r++) {
      UNROLL
      for (float value : values[r]) largest = max_nan(largest, fabsf(value));
    }
    return largest;
  }
};
