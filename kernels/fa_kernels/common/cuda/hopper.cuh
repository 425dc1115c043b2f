// Hopper's barriers, bulk copies and warpgroup MMAs, as inline PTX.
#pragma once

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

struct alignas(64) TensorMap {
  u64 opaque[16];

  INLINE void prefetch_descriptor() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory");
  }

  // Brings a box of a matrix into the L2 cache. That is safe even while a kernel writes to it.
  INLINE void prefetch(int row, int column) const {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(this),
                 "r"(column), "r"(row)
                 : "memory");
  }
};

// A policy for the L2 cache. What is read only ONCE is the first to make room.
template <bool ONCE> INLINE u64 cache_policy() {
  u64 policy;
  if (ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// For a value that all lanes share. After a shuffle ptxas knows that, and keeps what follows from
// it in uniform registers.
template <class T> INLINE T uniform(T x) { return __shfl_sync(ALL_LANES, x, 0); }

// True in one lane of a converged warp, and always the same one.
INLINE bool is_leader() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
  }

  INLINE void arrive(int count = 1) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(count)
                 : "memory");
  }

  // At this barrier's twin in the cluster's block `rank`.
  INLINE void arrive_in_block(int rank) {
    asm volatile(
        "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  INLINE void arrive_as_warp() {
    __syncwarp();
    if (is_leader()) arrive();
  }

  // The phase also waits for the copies that this thread has made with `start_copy`.
  INLINE void expect_own_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // A copy whose bytes the phase already expects.
  INLINE void copy_expected(void* target, const void* source, int bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%2], [%3], %1, [%0];"
        :
        : "r"(shared_address(this)), "r"(bytes), "r"(shared_address(target)), "l"(source)
        : "memory");
  }

  // The phase also waits for the copy.
  INLINE void copy(void* target, const void* source, int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
    copy_expected(target, source, bytes);
  }

  // The same for rows of a 4-D tensor. Rows outside it arrive as zeros.
  INLINE void copy(void* target, const TensorMap& map, int i, int j, int row, int bytes) {
    asm volatile(
        "mbarrier.expect_tx.shared::cta.b64 [%0], %1;\n"
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%2], [%3, {%4, %5, %6, %7}], [%0];" ::"r"(shared_address(this)),
        "r"(bytes), "r"(shared_address(target)), "l"(&map), "r"(0), "r"(row), "r"(j), "r"(i)
        : "memory");
  }

  // Arrives, and has the phase wait for that many bytes of `copy_expected` or `copy_box`.
  INLINE void expect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // A box of a matrix. What lies outside the matrix arrives as zeros.
  INLINE void copy_box(void* target, const TensorMap& map, int row, int column, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%1], [%2, {%3, %4}], [%0], %5;" ::"r"(shared_address(this)),
        "r"(shared_address(target)), "l"(&map), "r"(column), "r"(row), "l"(policy)
        : "memory");
  }

  // The same, to this place and this barrier in each block of the cluster that has a bit in
  // `ranks`.
  INLINE void multicast_box(void* target, const TensorMap& map, int row, int column, u16 ranks) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%1], [%2, {%3, %4}], [%0], %5;" ::"r"(shared_address(this)),
        "r"(shared_address(target)), "l"(&map), "r"(column), "r"(row), "h"(ranks)
        : "memory");
  }

  // Waits for the end of a phase with this parity. Phase -1 counts as ended.
  INLINE void wait(u32 phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }
};

// A ring of buffers. Its n-th use, from 0, is of buffer n % SIZE.
template <int SIZE> struct Ring {
  Barrier full[SIZE], empty[SIZE];

  INLINE void init(int writers, int readers) {
    for (int i = 0; i < SIZE; i++) full[i].init(writers), empty[i].init(readers);
  }
  INLINE void wait_to_write(u32 n) { empty[n % SIZE].wait(n / SIZE + 1); }
  INLINE void written(u32 n) { full[n % SIZE].arrive_as_warp(); }
  INLINE void wait_to_read(u32 n) { full[n % SIZE].wait(n / SIZE); }
  INLINE void read(u32 n) { empty[n % SIZE].arrive_as_warp(); }
};

// A thread's own copy of 16 bytes to shared memory, or zeros if they do not exist.
INLINE void start_copy(void* target, const void* source, bool exists = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(exists ? 16 : 0)
               : "memory");
}

// Lets the tensor cores see what ordinary stores have put in shared memory.
INLINE void fence_for_mma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// For all threads of a cluster that have not ended. What came before an arrival is seen after a
// wait.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of the cluster's block `rank`.
INLINE float4 load_from_block(const float* own, int rank) {
  float4 x;
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5;"
      " ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }"
      : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
      : "r"(shared_address(own)), "r"(rank)
      : "memory");
  return x;
}

// An MMA operand has rows of 64 or 128 bytes; a wider one is cut into panels of 128. The 16-byte
// chunks of a row are swizzled, so that 8 rows cover all banks.
template <int WIDTH, int ROWS> INLINE u32 swizzled(u32 row, u32 chunk) {
  if constexpr (WIDTH == 64) return row * 64 + (chunk ^ row / 2 % 4) * 16;
  else return chunk / 8 * (ROWS * 128) + row * 128 + (chunk % 8 ^ row % 8) * 16;
}

// Describes the 32 bytes from `column` on, of all rows of the operand at `address`.
template <int WIDTH, int ROWS> INLINE u64 descriptor(u32 address, int column) {
  constexpr u32 LAYOUT = WIDTH == 64 ? 2u << 30 | 32 : 1u << 30 | 64;  // swizzle, and 8 rows' size
  const u32 start = address / 16 + (column / 128 * (ROWS * 128) + column % 128) / 16;
  u64 whole;
  asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(start), "n"(LAYOUT));
  return whole;
}

// Such a descriptor, for the operand that lies `count` times BYTES further on.
template <u32 BYTES> INLINE u64 moved(u64 descriptor, u32 count) {
  u32 start, layout;
  asm("mov.b64 {%0, %1}, %2;" : "=r"(start), "=r"(layout) : "l"(descriptor));
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(start + count * (BYTES / 16)), "r"(layout));
  return descriptor;
}

// A descriptor for an operand with no swizzle, laid out as [column / 16][ROWS][16]. An MMA reads 8
// rows, so those beyond ROWS overlap the next columns, and their results mean nothing.
template <int ROWS> INLINE u64 packed_descriptor(u32 address, int column) {
  address %= 1 << 18;  // above that lies the block's rank in its cluster
  return u64(ROWS) << 32 | ROWS << 16 | (address / 16 + column / 16 * ROWS);
}

// Describes an operand whose every 8 rows of 16 bytes are the n-th 128 bytes from `address` on.
INLINE u64 repeating_descriptor(u32 address, int n) {
  u64 whole;
  asm("mov.b64 %0, {%1, 0};" : "=l"(whole) : "r"(address / 16 + 8 * n));
  return whole;
}

// Four 8 x 8 matrices of 16-bit values, such as an MMA's A operand. Each lane names one row.
template <bool TRANSPOSES> INLINE void load_matrices(u32* words, u32 row) {
#define LOAD_MATRICES(option)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])             \
               : "r"(row)                                                                   \
               : "memory")
  if constexpr (TRANSPOSES) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
}

INLINE void store_matrices(u32 row, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

INLINE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across an MMA's wait.
template <class T, int N> INLINE void pin(T (&registers)[N]) {
  UNROLL
  for (T& x : registers) {
    if constexpr (same<T, float>) asm volatile("" : "+f"(x)::"memory");
    else asm volatile("" : "+r"(x)::"memory");
  }
}

#define OPERANDS_4(kind, d, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define OPERANDS_16(kind, d, i)                                                   \
  OPERANDS_4(kind, d, i), OPERANDS_4(kind, d, i + 4), OPERANDS_4(kind, d, i + 8), \
      OPERANDS_4(kind, d, i + 12)
#define OPERANDS_32(kind, d, i) OPERANDS_16(kind, d, i), OPERANDS_16(kind, d, i + 16)
#define FIRST_4 "%0, %1, %2, %3"
#define FIRST_8 FIRST_4 ", %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 \
  FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_36 FIRST_32 ", %32, %33, %34, %35"
#define FIRST_64                                                                      \
  FIRST_36                                                                            \
  ", %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51," \
  " %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FIRST_128                                                                            \
  FIRST_64                                                                                   \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80,"   \
  " %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97,"    \
  " %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112," \
  " %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// d (+)= a x b^T, for 64 rows and 32 8-bit columns of a. The size of d gives the rows of b.
#define FP8_MMA(SIZE, ROWS, A, B, ADDS, ...)                            \
  INLINE void mma(float (&d)[SIZE], u64 a, u64 b, bool adds) {          \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #ADDS         \
                 ", 0;"                                                 \
                 " wgmma.mma_async.sync.aligned.m64n" #ROWS             \
                 "k32.f32.e4m3.e4m3"                                    \
                 " {" FIRST_##SIZE "}, %" #A ", %" #B ", adds, 1, 1; }" \
                 : __VA_ARGS__                                          \
                 : "l"(a), "l"(b), "r"(int(adds)));                     \
  }
FP8_MMA(4, 8, 4, 5, 6, OPERANDS_4("+f", d, 0))
FP8_MMA(8, 16, 8, 9, 10, OPERANDS_4("+f", d, 0), OPERANDS_4("+f", d, 4))
FP8_MMA(16, 32, 16, 17, 18, OPERANDS_16("+f", d, 0))
FP8_MMA(32, 64, 32, 33, 34, OPERANDS_32("+f", d, 0))
FP8_MMA(64, 128, 64, 65, 66, OPERANDS_32("+f", d, 0), OPERANDS_32("+f", d, 32))
FP8_MMA(128, 256, 128, 129, 130, OPERANDS_32("+f", d, 0), OPERANDS_32("+f", d, 32),
        OPERANDS_32("+f", d, 64), OPERANDS_32("+f", d, 96))

INLINE void mma(int (&d)[64], u64 a, u64 b, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %66, 0;"
      " wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" FIRST_64 "}, %64, %65, adds; }"
      : OPERANDS_32("+r", d, 0), OPERANDS_32("+r", d, 32)
      : "l"(a), "l"(b), "r"(int(adds)));
}

// The bits of floats, from e4m3 operands. An INT8 MMA may follow with no wait, as its shape is
// this.
INLINE void set_to_product(int (&d)[64], u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" FIRST_64
               "}, %64, %65, 0, 1, 1;"
               : OPERANDS_32("+r", d, 0), OPERANDS_32("+r", d, 32)
               : "l"(a), "l"(b));
}

// Here d holds pairs of fp16.
INLINE void mma(u32 (&d)[32], const u32* a, u64 b, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"
      " wgmma.mma_async.sync.aligned.m64n128k32.f16.e4m3.e4m3"
      " {" FIRST_32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1; }"
      : OPERANDS_32("+r", d, 0)
      : OPERANDS_4("r", a, 0), "l"(b), "r"(int(adds)));
}

INLINE void mma(float (&d)[68], const u32* a, u64 b, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %73, 0;"
      " wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3"
      " {" FIRST_64 ", %64, %65, %66, %67}, {%68, %69, %70, %71}, %72, adds, 1, 1; }"
      : OPERANDS_32("+f", d, 0), OPERANDS_32("+f", d, 32), OPERANDS_4("+f", d, 64)
      : OPERANDS_4("r", a, 0), "l"(b), "r"(int(adds)));
}

INLINE void mma(float (&d)[36], const u32* a, u64 b, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %41, 0;"
      " wgmma.mma_async.sync.aligned.m64n72k32.f32.e4m3.e4m3"
      " {" FIRST_36 "}, {%36, %37, %38, %39}, %40, adds, 1, 1; }"
      : OPERANDS_32("+f", d, 0), OPERANDS_4("+f", d, 32)
      : OPERANDS_4("r", a, 0), "l"(b), "r"(int(adds)));
}
