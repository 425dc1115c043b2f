// The Hadamard rotation that Q and K get before they are rounded to 8 bits.
//
// A warp takes a part of 512 channels at a time, as four runs of 128, whatever the head size. A
// thread ends with 16 neighbouring channels: with (g, t) = (lane / 4, lane % 4), piece g of run t.
//
// The rotation has one butterfly for each bit of the channel number. Shuffles would be slow beside
// a prefill block's MMAs, so one small MMA does the bits that lie across lanes. For it, a thread
// loads channels 16t + 8 * (g % 2) and 64 more of run g / 2.
//
// Constants: Code, PADDED.
#pragma once

constexpr int PART_ROWS = 512 / PADDED;
constexpr float ROTATION_UNIT = PADDED == 64 ? 0.125f : 0.08838834764831845f;  // for orthonormal
constexpr float LARGEST_CODE = same<Code, s8> ? 127.0f : 448.0f;

struct Part {
  Vector<u32, 4> halves[2];
};

// Where in a part a thread's half i starts, and where its results do.
INLINE int loaded_at(int i) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  return g / 2 * 128 + 16 * t + g % 2 * 8 + 64 * i;
}

INLINE int rotated_at() { return threadIdx.x % 4 * 128 + threadIdx.x % 32 / 4 * 16; }

// Combines the lanes that hold the results of one row.
template <class Combine> INLINE float across_rotated_row(float x, Combine combine) {
  x = across_lanes<4, PADDED == 64 ? 16 : 32>(x, combine);
  return PADDED == 256 ? across_lanes<1, 2>(x, combine) : x;
}

// Those for the bits of the index from FIRST on.
template <int FIRST, int N> INLINE void butterflies(float (&x)[N]) {
  UNROLL
  for (int bit = FIRST; bit < N; bit *= 2) {
    UNROLL
    for (int i = 0; i < N; i++) {
      if (i & bit) continue;
      const float other = x[i + bit];
      x[i + bit] = x[i] - other;
      x[i] += other;
    }
  }
}

template <class T> INLINE void rotate(const Part& part, float (&x)[16]) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  u32 matrix[4];
  UNROLL
  for (int i = 0; i < 4; i++) {
    float sign = __popc(g & (t + i / 2 * 4) & (PADDED == 64 ? 3 : 7)) % 2 ? -1.0f : 1.0f;
    if (PADDED == 64 && g / 4 != i / 2) sign = 0.0f;  // a run is two rows
    matrix[i] = pack2<T>(sign, i % 2 ? -sign : sign);
  }
  UNROLL
  for (int i = 0; i < 4; i++) {
    float y[4] = {};
    warp_mma<T>(y, matrix, part.halves[0].at[i], PADDED == 64 ? 0 : part.halves[1].at[i]);
    if constexpr (PADDED == 64) {  // apart, as the matrix's zeros would not stop the other's NaN
      float second[4] = {};
      warp_mma<T>(second, matrix, 0, part.halves[1].at[i]);
      UNROLL
      for (int j = 0; j < 4; j++) y[j] = g < 4 ? y[j] : second[j];
    }
    x[2 * i] = y[0], x[2 * i + 8] = y[1], x[2 * i + 1] = y[2], x[2 * i + 9] = y[3];
  }
  butterflies<2>(x);
}

// The same rotation of 16 rows that a warp holds as an MMA's A operands, one for each 16 channels.
// A thread ends with channels 4t..4t+3 of each 16, in rows g and g + 8, as an 8-bit operand has
// them.
template <class T, int RUNS>
INLINE void rotate_operand(const u32 (&operand)[RUNS][4], u32 lane, float (&x)[2][4 * RUNS]) {
  const int g = lane / 4, t = lane % 4;
  UNROLL
  for (int pair = 0; pair < 4; pair += 2) {
    const int channel = g / 2 * 4 + pair + g % 2;  // that column g of the matrix makes
    const auto signs = [&](int k) {
      const float sign = __popc(channel & k) % 2 ? -1.0f : 1.0f;
      return pack2<T>(sign, g % 2 ? -sign : sign);
    };
    UNROLL
    for (int run = 0; run < RUNS; run++) {
      float y[4] = {};
      warp_mma<T>(y, operand[run], signs(2 * t), signs(2 * t + 8));
      UNROLL
      for (int i = 0; i < 4; i++) x[i / 2][4 * run + pair + i % 2] = y[i];
    }
  }
  butterflies<4>(x[0]), butterflies<4>(x[1]);
}

INLINE u32 four_codes(const float* x, float inverse) {
  if constexpr (same<Code, e4m3>) {
    return pack4_fp8<e4m3>(x[0] * inverse, x[1] * inverse, x[2] * inverse, x[3] * inverse);
  }
  // Adding 1.5 * 2^23 leaves the nearest integer in the low byte.
  const auto code = [&](int i) { return __float_as_uint(fmaf(x[i], inverse, 12582912.0f)); };
  return __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40),
                     0x5410);
}

INLINE Vector<u32, 4> sixteen_codes(const float (&x)[16], float inverse) {
  Vector<u32, 4> codes;
  UNROLL
  for (int i = 0; i < 4; i++) codes.at[i] = four_codes(x + 4 * i, inverse);
  return codes;
}
