// Sorts the row tiles of a ragged batch, longest first, so that paged_prefill.cu's blocks end
// together.
//
// Every block measures all row tiles, and then each of its warps counts those that come before one.
//
// Constants: THREADS, which is at least the count of row tiles, and those of the headers.

#include "attention/cuda/paged_items.cuh"

struct Params {
  const char* seq_lens;
  const char* cu_seqlens;
  int* order;
  i64 lens_stride, cu_stride;
  int lens_unit, cu_unit, capacity, window, batch, tokens, row_tiles;
};

// Rises with the count of steps, but only in eighths. So neighbours in a long sequence stay
// together, and find each other's keys in the L2 cache.
INLINE int length_class(const Params& p, const Place& place) {
  if (place.rows <= 0) return 0;
  const int first = max(max(end_of_keys(place, 0), 0) - p.window, 0) / KEYS;
  const int steps = max((end_of_keys(place, ROWS) + KEYS - 1) / KEYS - first, 1);
  return __float_as_int(float(steps)) >> 20;
}

extern "C" __global__ __launch_bounds__(THREADS) void paged_order_kernel(
    const __grid_constant__ Params p) {
  __shared__ int priorities[THREADS];  // no two are equal
  wait_for_earlier_kernels();
  if (threadIdx.x < p.row_tiles) {
    priorities[threadIdx.x] = length_class(p, place_of(p, threadIdx.x, 0)) * THREADS + threadIdx.x;
  }
  __syncthreads();
  const int row_tile = (blockIdx.x * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (row_tile >= p.row_tiles) return;
  int before = 0;
  for (int i = lane; i < p.row_tiles; i += 32) before += priorities[i] > priorities[row_tile];
  before = __reduce_add_sync(ALL_LANES, before);
  if (lane == 0) p.order[before] = row_tile;
}
