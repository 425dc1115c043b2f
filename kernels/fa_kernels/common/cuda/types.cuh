// Number formats, and conversions between them. NVRTC has no headers, so these are inline PTX.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};
struct s8 {
  u8 bits;
};

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr u32 ALL_LANES = 0xFFFFFFFFu;
constexpr float LOG2E = 1.4426950408889634f;
#define INFINITY __int_as_float(0x7F800000)

// Two 16-bit numbers in one word, the first in the low half.
template <class T> INLINE u32 pack2(float first, float second) {
  u32 word;
  if constexpr (same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

// As `pack2` of two `saturated` numbers, in one instruction.
template <class T> INLINE u32 pack2_saturated(float first, float second) {
  u32 word;
  if constexpr (same<T, bf16>) {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

template <class T> INLINE float2 unpack2(u32 word) {
  if constexpr (same<T, bf16>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000u)};
  } else {
    float2 pair;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
  }
}

// Adds two such words. bf16 needs sm90.
template <class T> INLINE u32 add2(u32 a, u32 b) {
  if constexpr (same<T, bf16>) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// For each half of two such words, the larger magnitude, with any sign. Keeps a NaN.
template <class T> INLINE u32 larger_magnitudes(u32 a, u32 b) {
  if constexpr (same<T, bf16>) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Two FP8 numbers. Saturates, and rounds to nearest even.
template <class T> INLINE u16 pack2_fp8(float first, float second) {
  u16 pair;
  if constexpr (same<T, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class T> INLINE u32 pack4_fp8(float a, float b, float c, float d) {
  u32 word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(pack2_fp8<T>(a, b)), "h"(pack2_fp8<T>(c, d)));
  return word;
}

INLINE u32 e4m3x2_to_f16x2(u16 pair) {
  u32 word;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
  return word;
}

template <class T> INLINE float to_float(T x) {
  if constexpr (same<T, float>) return x;
  else return unpack2<T>(x.bits).x;
}

template <class T> INLINE T from_float(float x) {
  if constexpr (same<T, float>) return x;
  else if constexpr (sizeof(T) == 2) return {u16(pack2<T>(x, 0.0f))};
  else return {u8(pack2_fp8<T>(x, 0.0f))};
}

template <class T> INLINE float rounded_to(float x) { return to_float(from_float<T>(x)); }

// Unlike fmaxf and fminf, these keep a NaN.
INLINE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Brings x into the range of the 16-bit type T, and keeps a NaN.
template <class T> INLINE float saturated(float x) {
  const float limit = same<T, f16> ? 65504.0f : 0x1.FEp127f;
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Combines the lanes that differ only in the bits FIRST, 2 * FIRST, ... below END.
template <int FIRST, int END, class T, class Combine> INLINE T across_lanes(T x, Combine combine) {
  UNROLL
  for (int bit = FIRST; bit < END; bit *= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, bit));
  return x;
}

struct Sum {
  INLINE float operator()(float a, float b) const { return a + b; }
};
struct Max {
  INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct MaxNan {
  INLINE float operator()(float a, float b) const { return max_nan(a, b); }
};

// N values that move in accesses of up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

template <int N, class T> INLINE void store(T* target, const float* values) {
  if constexpr (sizeof(T) == 1 && N % 4 == 0) {
    Vector<u32, N / 4> words;
    UNROLL
    for (int i = 0; i < N; i += 4) {
      words.at[i / 4] = pack4_fp8<T>(values[i], values[i + 1], values[i + 2], values[i + 3]);
    }
    *(decltype(words)*)target = words;
  } else if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Vector<u32, N / 2> words;
    UNROLL
    for (int i = 0; i < N; i += 2) words.at[i / 2] = pack2<T>(values[i], values[i + 1]);
    *(decltype(words)*)target = words;
  } else {
    Vector<T, N> vector;
    UNROLL
    for (int i = 0; i < N; i++) vector.at[i] = from_float<T>(values[i]);
    *(Vector<T, N>*)target = vector;
  }
}

// cap * tanh(logit / cap), for a logit in log2 units. The hardware's own tanh is too coarse.
INLINE float soft_capped(float logit, float cap) {
  return (__fdividef(-2.0f, fast_exp2(logit * (2.0f / cap)) + 1.0f) + 1.0f) * (cap * LOG2E);
}

// The bits first <= i < end of a word. A funnel shift clamps its count to 32.
INLINE u32 bits_between(int first, int end) {
  return __funnelshift_lc(0, ~0u, max(first, 0)) & __funnelshift_lc(~0u, 0, max(end, 0));
}

INLINE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

INLINE float read_or(const float* values, i64 index, float absent) {
  return values ? __ldg(values + index) : absent;
}

// sum += a x b, for 16 x 16 and 16 x 8 values of the 16-bit type T.
template <class T> INLINE void warp_mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define WARP_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type             \
      ".f32"                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (same<T, bf16>) WARP_MMA("bf16");
  else WARP_MMA("f16");
}

// As __syncthreads, for the block's first COUNT threads.
template <int COUNT> INLINE void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
}

// Under PDL (programmatic dependent launch) a kernel may start while the one before it is still
// running. So each thread calls this before it touches memory that an earlier one may still use.
INLINE void wait_for_earlier_writes() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// It starts once a thread of every block has said so, or has ended.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE void wait_for_earlier_kernels() {
  wait_for_earlier_writes();
  let_next_kernel_start();
}
