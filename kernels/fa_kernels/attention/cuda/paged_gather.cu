// Brings tiles of a paged cache into the stream's layout once, for the many items of
// paged_prefill.cu that read them.
//
// A block stands for an item, and fills the slot that it brings. The keys of a page outside the
// cache are zeros, and hidden.
//
// Constants: SLOT_BYTES, and those of the headers.

#include "attention/cuda/paged_items.cuh"
#include "attention/cuda/transposer.cuh"

struct Params {
  const u8* k;
  const u8* v;
  const char* tables;
  const char* seq_lens;
  const char* cu_seqlens;
  Slot* slots;
  i64 cache_strides[3], table_strides[2], lens_stride, cu_stride;
  int table_unit, lens_unit, cu_unit, pages, capacity, window, batch, tokens, row_tiles;
};

static_assert(sizeof(Slot) == SLOT_BYTES);

extern "C" __global__ __launch_bounds__(KEYS) void paged_gather_kernel(
    const __grid_constant__ Params p) {
  __shared__ __align__(1024) u8 raw[KEYS * DIM], transposed[DIM * KEYS];
  wait_for_earlier_kernels();
  const Place place = place_of(p, blockIdx.x / KV_HEADS, blockIdx.x % KV_HEADS);
  const Gathered gathered = gathered_tiles(p, place);
  const int tile = gathered.first + place.first_row / ROWS;
  if (place.rows < ROWS || tile >= gathered.end) return;
  Slot& slot = p.slots[i64(gathered.offset + tile) * KV_HEADS + place.kv_head];

  // Each thread finds one key, and then its warp reads those 32 keys, row by row.
  const int key = tile * KEYS + threadIdx.x, lane = threadIdx.x % 32, chunk = lane % CHUNKS;
  const i64 page = page_of(p, place.sequence, key, true);
  const u32 hidden = __ballot_sync(ALL_LANES, !exists(p, page));
  const i64 offset = (exists(p, page) ? page : 0) * p.cache_strides[0] +
                     place.kv_head * p.cache_strides[1] + key % PAGE * p.cache_strides[2];
  const auto owner = [&](int i) { return (32 * i + lane) / CHUNKS; };
  uint4 keys[CHUNKS] = {}, values[CHUNKS] = {};
  UNROLL
  for (int i = 0; i < CHUNKS; i++) {
    const i64 at = __shfl_sync(ALL_LANES, offset, owner(i)) + 16 * chunk;
    if (hidden >> owner(i) & 1) continue;
    keys[i] = __ldg((const uint4*)(p.k + at)), values[i] = __ldg((const uint4*)(p.v + at));
  }
  UNROLL
  for (int i = 0; i < CHUNKS; i++) {
    const u32 at = swizzled<DIM, KEYS>(threadIdx.x - lane + owner(i), chunk);
    *(uint4*)(slot.k + at) = keys[i], *(uint4*)(raw + at) = values[i];
  }
  __syncwarp();
  Transposer(raw).finish(transposed);
  __syncthreads();
  UNROLL
  for (int i = 0; i < CHUNKS; i++) {
    ((uint4*)slot.v)[i * KEYS + threadIdx.x] = ((const uint4*)transposed)[i * KEYS + threadIdx.x];
  }
  if (lane == 0) slot.hidden[threadIdx.x / 32] = hidden;
}
