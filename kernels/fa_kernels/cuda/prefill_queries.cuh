// How the producers of a prefill block bring an item's queries to 8 bits.
//
// A warp takes 512 channels at a time, as four runs of 128, whatever the head size. A thread ends
// with 16 neighbouring channels: with (g, t) = (lane / 4, lane % 4), part g of run t.
//
// The Hadamard rotation that the prologue gives K has one butterfly for each bit of the channel
// number. Shuffles would be slow beside the consumers' MMAs, so one small MMA does the bits that
// lie across lanes. For it, a thread loads channels 16t + 8 * (g % 2) and 64 more of run g / 2.
//
// Constants: Model, Code, DIM, ROTATES.
#pragma once

#include "prefill_stream.cuh"

constexpr int WARP_QUERIES = 512 / PADDED;

struct QueryPart {
  Vector<u32, 4> halves[2];
};

template <class Query> INLINE QueryPart load_query_part(int first_row, Query query) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  QueryPart part = {};
  UNROLL
  for (int i = 0; i < 2; i++) {
    const int at = ROTATES ? g / 2 * 128 + 16 * t + g % 2 * 8 + 64 * i : 128 * t + 16 * g + 8 * i;
    const Model* row = query(first_row + at / PADDED);
    if (row && at % PADDED < DIM) part.halves[i] = *(const Vector<u32, 4>*)(row + at % PADDED);
  }
  return part;
}

// Returns the factor that makes the rotation orthonormal.
INLINE float rotate(const QueryPart& part, float (&x)[16]) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  u32 matrix[4];
  UNROLL
  for (int i = 0; i < 4; i++) {
    float sign = __popc(g & (t + i / 2 * 4) & (PADDED == 64 ? 3 : 7)) % 2 ? -1.0f : 1.0f;
    if (PADDED == 64 && g / 4 != i / 2) sign = 0.0f;  // a run is two queries
    matrix[i] = pack2<Model>(sign, i % 2 ? -sign : sign);
  }
  UNROLL
  for (int i = 0; i < 4; i++) {
    float y[4] = {};
    warp_mma<Model>(y, matrix, part.halves[0].at[i], part.halves[1].at[i]);
    x[2 * i] = y[0], x[2 * i + 8] = y[1], x[2 * i + 1] = y[2], x[2 * i + 9] = y[3];
  }
  UNROLL
  for (int bit = 2; bit < 16; bit *= 2) {
    UNROLL
    for (int i = 0; i < 16; i++) {
      if (i & bit) continue;
      const float other = x[i + bit];
      x[i + bit] = x[i] - other;
      x[i] += other;
    }
  }
  return PADDED == 64 ? 0.125f : 0.08838834764831845f;
}

INLINE u32 query_codes(const float* x, float inverse) {
  if constexpr (same<Code, e4m3>) {
    return pack4_fp8<e4m3>(x[0] * inverse, x[1] * inverse, x[2] * inverse, x[3] * inverse);
  }
  // Adding 1.5 * 2^23 leaves the nearest integer in the low byte.
  const auto code = [&](int i) { return __float_as_uint(fmaf(x[i], inverse, 12582912.0f)); };
  return __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40),
                     0x5410);
}

// Quantizes `rows` queries, by one of WARPS warps. `query(row)` is null past the last, and
// `given(row)` where there is no static scale. Later rows keep stale codes, which harm no other.
template <int WARPS, class Query, class Given>
INLINE void store_queries(Stream& stream, int slot, int warp, int rows, float factor, Query query,
                          Given given) {
  const int at = threadIdx.x % 4 * 128 + threadIdx.x % 32 / 4 * 16;
  QueryPart part = load_query_part(warp * WARP_QUERIES, query);
  for (int first = warp * WARP_QUERIES; first < rows; first += WARPS * WARP_QUERIES) {
    float x[16], unit = 1.0f;
    if constexpr (ROTATES) {
      unit = rotate(part, x);
    } else {
      UNROLL
      for (int i = 0; i < 8; i++) {
        const float2 pair = unpack2<Model>(part.halves[i / 4].at[i % 4]);
        x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
      }
    }
    part = load_query_part(first + WARPS * WARP_QUERIES, query);

    float amax = 0.0f;
    UNROLL
    for (float value : x) amax = max_nan(amax, fabsf(value));
    amax = across_lanes<4, PADDED == 64 ? 16 : 32>(amax, MaxNan());
    if (PADDED == 256) amax = across_lanes<1, 2>(amax, MaxNan());
    const int row = first + at / PADDED;
    constexpr float STEP = same<Code, s8> ? 1 / 127.0f : 1 / 448.0f;
    const float scale = read_or(given(row), 0, max_nan(amax * STEP, 0x1p-126f));
    // The consumers look for the largest score, so the factor has to be positive.
    const float inverse = __fdividef(1.0f, copysignf(scale, factor));
    Vector<u32, 4> codes;
    UNROLL
    for (int i = 0; i < 4; i++) codes.at[i] = query_codes(x + 4 * i, inverse);
    *(Vector<u32, 4>*)(stream.q[slot] + swizzled<PADDED, ROWS>(row, at % PADDED / 16)) = codes;
    if (at % PADDED == 0) stream.item[slot].factor[row] = fabsf(factor * unit * scale);
  }
}
