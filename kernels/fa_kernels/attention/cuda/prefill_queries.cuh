// How the producers of a prefill block bring an item's queries to 8 bits.
//
// Constants: Model, DIM, ROTATES, HALF_SCORES, and those of the headers.
#pragma once

#include "attention/cuda/prefill_stream.cuh"
#include "common/cuda/hadamard.cuh"

template <class Query> INLINE Part load_query_part(int first_row, int rows, Query query) {
  Part part = {};
  UNROLL
  for (int i = 0; i < 2; i++) {
    const int at = ROTATES ? loaded_at(i) : rotated_at() + 8 * i;
    const Model* row = query(min(first_row + at / PADDED, rows - 1));
    if (DIM == PADDED || at % PADDED < DIM) {
      part.halves[i] = *(const Vector<u32, 4>*)(row + at % PADDED);
    }
  }
  return part;
}

INLINE void unpack(const Part& part, float (&x)[16]) {
  if constexpr (ROTATES) return rotate<Model>(part, x);
  UNROLL
  for (int i = 0; i < 8; i++) {
    const float2 pair = unpack2<Model>(part.halves[i / 4].at[i % 4]);
    x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
  }
}

// In four chains, as a warp that works alone is bound by latency.
template <int N, class Combine> INLINE float over_magnitudes(const float (&x)[N], Combine combine) {
  float parts[4];
  UNROLL
  for (int i = 0; i < N; i++)
    parts[i % 4] = i < 4 ? fabsf(x[i]) : combine(parts[i % 4], fabsf(x[i]));
  return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
}

template <class Combine> INLINE float over_query(const float (&x)[16], Combine combine) {
  return across_rotated_row(over_magnitudes(x, combine), combine);
}

INLINE float fitting_scale(float amax) { return max_nan(amax * (1 / LARGEST_CODE), 0x1p-126f); }

// The consumers look for the largest score, so the codes take the factor's sign.
INLINE float inverse_of(float scale, float factor) {
  return __fdividef(1.0f, copysignf(scale, factor));
}

// A power of two to divide a row's codes by, so that no sum of their products with K's overflows
// fp16. Rotated channels are all alike in size. Others are not, and small ones need all the room.
constexpr float ROTATED_HEADROOM = HALF_SCORES ? 4 * PADDED : 1;
INLINE float headroom(const float (&codes)[16]) {
  if constexpr (ROTATES || !HALF_SCORES) return ROTATED_HEADROOM;
  const float least = fmaxf(over_query(codes, Sum()) * (1 / 128.0f), 1.0f);
  return __int_as_float(__float_as_int(least) + 0x7FFFFF & 0x7F800000);
}

// Quantizes item n's rows from `first` on, which `unpack` has left in x. `static_scale` may be
// null.
INLINE void store_part(Stream& stream, u32 n, u32 first, float (&x)[16], float factor,
                       const float* static_scale) {
  const u32 at = rotated_at(), row = first + at / PADDED;
  const float scale = read_or(static_scale, 0, fitting_scale(over_query(x, MaxNan())));
  float inverse = inverse_of(scale, factor);
  if constexpr (!ROTATES) {  // a static scale saturates, and has to before the headroom is made
    UNROLL
    for (float& value : x) value = max_nan(min_nan(value * inverse, 448.0f), -448.0f);
    inverse = 1.0f;
  }
  const float room = headroom(x);
  *(Vector<u32, 4>*)(stream.q[n % 2] + swizzled<PADDED, ROWS>(row, at % PADDED / 16)) =
      sixteen_codes(x, inverse * __int_as_float(0x7F000000 - __float_as_int(room)));
  if (at % PADDED == 0) {
    stream.item[n % ITEMS].factor[row] =
        fabsf(factor * scale) * (ROTATES ? ROTATION_UNIT : 1) * room;
  }
}

// Quantizes `rows` queries, by one of WARPS warps. `scale_at(row)` is null where there is no static
// scale. Later rows repeat the last or keep stale codes, which harm no other.
template <int WARPS, class Query, class ScaleAt>
INLINE void store_queries(Stream& stream, u32 n, int warp, int rows, float factor, Query query,
                          ScaleAt scale_at) {
  Part part = load_query_part(warp * PART_ROWS, rows, query);
  NO_UNROLL
  for (int first = warp * PART_ROWS; first < rows; first += WARPS * PART_ROWS) {
    float x[16];
    unpack(part, x);
    part = load_query_part(first + WARPS * PART_ROWS, rows, query);
    store_part(stream, n, first, x, factor, scale_at(first + rotated_at() / PADDED));
  }
}
