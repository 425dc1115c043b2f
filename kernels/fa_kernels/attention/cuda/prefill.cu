// 8-bit prefill attention on Hopper, over the dense K and V tiles of tiles.cu.
//
// An item is 128 queries of one head, and V_TILE of its value channels. Each tile of keys lies
// as shared memory wants it, so one producer warp moves it with one bulk copy. The other
// three describe the next item and bring its queries meanwhile.
//
// Constants: THREADS, KV_HEADS, GROUP, V_DIM, V_PADDED, CAUSAL, SUMMARY_ROWS, and those of the
// headers.

#include "attention/cuda/prefill_consumer.cuh"
#include "attention/cuda/prefill_queries.cuh"
#include "attention/cuda/prefill_queue.cuh"

struct Params {
  const Model* q;
  const u8* k;
  const u8* v;
  const float* k_scales;
  const float* v_scales;
  const u8* masked_k;
  const float* masked_scales;
  const int* bounds;
  const u8* block_states;
  const int* block_bounds;
  const u8* mask;
  const int* summary;
  const u8* key_mask;
  const float* sinks;
  const float* static_scale;
  Out* out;
  float* out_scales;
  float* lse;
  u32* item_counter;
  i64 q_strides[3], bounds_strides[3], mask_strides[4], summary_strides[2], key_mask_stride;
  i64 blocks_strides[4], block_bounds_strides[3], out_strides[3], sinks_stride;
  int q_len, kv_len, flat_kv_heads, section;
  float scale, softcap;
};

constexpr int V_PARTS = V_PADDED / V_TILE, PER_KV_HEAD = GROUP * V_PARTS;
constexpr int QUERY_WARPS = 3;
constexpr int FULL_BLOCK = 2;  // as in spec.py. A block is an item's rows by a step's keys

struct Place {
  int flat_kv_head, batch, head, first_row, first_channel;
};

INLINE u32 row_tiles(const Params& p) { return (p.q_len + ROWS - 1) / ROWS; }
INLINE u32 item_count(const Params& p) { return p.flat_kv_heads * PER_KV_HEAD * row_tiles(p); }

// Items are grouped in sections of KV heads that fit the L2 cache. Sections run from long rows to
// short and back in turn, so that neighbours are always alike and the last items are short.
INLINE Place place_of(const Params& p, u32 item) {
  const u32 per_section = p.section * PER_KV_HEAD * row_tiles(p);
  const u32 first = item / per_section * p.section, left = p.flat_kv_heads - first;
  const u32 per_row_tile = min(u32(p.section), left) * PER_KV_HEAD;
  const u32 position = item % per_section / per_row_tile,
            within = item % per_section % per_row_tile;
  const u32 row_tile = (left - 1) / p.section % 2 ? position : row_tiles(p) - 1 - position;
  const int flat_kv_head = first + within / PER_KV_HEAD;
  const int head = flat_kv_head % KV_HEADS * GROUP + within % GROUP;
  return {flat_kv_head, flat_kv_head / KV_HEADS, head, int(row_tile * ROWS),
          int(within / GROUP % V_PARTS * V_TILE)};
}

// Rows past the end repeat the last query.
INLINE int2 key_range(const Params& p, const Place& place, int row, const int* bounds,
                      const i64 (&strides)[3]) {
  const int query = min(place.first_row + row, p.q_len - 1);
  int2 range = {0, CAUSAL ? min(query + 1, p.kv_len) : p.kv_len};
  if (bounds) {
    const int* pair = bounds + place.batch * strides[0] + query * strides[1];
    range = {min(max(pair[0], 0), p.kv_len), min(max(pair[strides[2]], 0), range.y)};
  }
  return range;
}

// The keys that a row sees of the tiles that are masked.
INLINE int2 masking_range(const Params& p, const Place& place, int row) {
  if constexpr (BLOCK_MASK) return key_range(p, place, row, p.block_bounds, p.block_bounds_strides);
  else return key_range(p, place, row, p.bounds, p.bounds_strides);
}

struct Queries {
  const Model* first;
  u32 stride;  // `vectorizable` keeps offsets within an item inside 32 bits
  int rows;

  INLINE Queries(const Params& p, const Place& place) : stride(p.q_strides[2]) {
    first = p.q + place.batch * p.q_strides[0] + place.head * p.q_strides[1] +
            place.first_row * p.q_strides[2];
    rows = min(p.q_len - place.first_row, ROWS);
  }

  INLINE const Model* operator()(int row) const { return first + row * stride; }
};

// All of an item but its queries.
INLINE void describe_item(const Params& p, const Place& place, int thread, Item& item) {
  const float* v_scales = p.v_scales + i64(place.flat_kv_head) * V_PADDED + place.first_channel;
  if (thread < V_TILE / 4) start_copy(item.v_scale + 4 * thread, v_scales + 4 * thread);
  NO_UNROLL
  for (int row = thread; row < ROWS; row += 32 * QUERY_WARPS) {
    const i64 query = min(place.first_row + row, p.q_len - 1);
    item.range[row] = masking_range(p, place, row);
    item.out[row] = place.first_row + row >= p.q_len
                        ? -1
                        : place.batch * p.out_strides[0] + place.head * p.out_strides[1] +
                              query * p.out_strides[2] + place.first_channel;
    if (SINKS) item.sink[row] = p.sinks[place.head * p.sinks_stride] * LOG2E;
    if (DENSE_MASK) {
      item.mask[row] = place.batch * p.mask_strides[0] + place.head * p.mask_strides[1] +
                       query * p.mask_strides[2];
    }
  }
  item.channels = V_DIM - place.first_channel;
  if (RETURNS_LSE) {
    item.lse =
        p.lse + (i64(place.batch) * (KV_HEADS * GROUP) + place.head) * p.q_len + place.first_row;
  }
}

INLINE void produce_items(const Params& p, Stream& stream, ItemQueue& queue) {
  const int thread = threadIdx.x - 32;
  for (u32 n = 0, item = blockIdx.x; item < item_count(p); item = queue.follow(n++)) {
    const Place place = place_of(p, item);
    const Queries queries(p, place);
    NO_UNROLL
    for (int i = thread; i < queries.rows * 4; i += 32 * QUERY_WARPS) {
      if (i % 4 * 64 < DIM) prefetch(queries(i / 4) + i % 4 * 64);
    }
    stream.items.wait_to_write(n);
    if (ITEMS > 2 && n == 2) stream.holds_first_queries.wait(0);
    if (STAGES_QUERIES) {
      stage_queries<32 * QUERY_WARPS>(stream.q[n % 2], thread, queries.rows, queries);
    }
    describe_item(p, place, thread, stream.item[n % ITEMS]);
    if (!STAGES_QUERIES) {
      store_queries<QUERY_WARPS>(stream, n, thread / 32, queries.rows, p.scale * LOG2E, queries,
                                 [](int) { return nullptr; });
      fence_for_mma();
    }
    stream.items.full[n % ITEMS].expect_own_copies();
    stream.items.written(n);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Asks a mask's summaries, whose format is in reference/mask.py, about a tile of an item.
INLINE void consult_summary(const Params& p, const Place& place, int tile, bool& live,
                            bool& clear) {
  bool any_live = false;
  for (int row = place.first_row; row < min(place.first_row + ROWS, p.q_len); row += SUMMARY_ROWS) {
    const int* summary =
        p.summary + place.batch * p.summary_strides[0] + row / SUMMARY_ROWS * p.summary_strides[1];
    any_live |= summary[3 + tile] > summary[2 + tile];
    clear &= tile >= summary[0] && tile < summary[1];
  }
  live &= any_live;
}

INLINE int block_state(const Params& p, const Place& place, int tile) {
  return p.block_states[place.batch * p.blocks_strides[0] + place.head * p.blocks_strides[1] +
                        place.first_row / ROWS * p.blocks_strides[2] + tile * p.blocks_strides[3]];
}

INLINE void produce_steps(const Params& p, Stream& stream, ItemQueue& queue) {
  const int lane = threadIdx.x, tiles = (p.kv_len + KEYS - 1) / KEYS;
  const u8* values = nullptr;  // those of the step before
  float last_scale = 0.0f;
  u32 n = 0;
  // `flat_tile` is negative for a step without keys.
  const auto send = [&](i64 flat_tile, int flags, int first_key, float k_scale, u32 hidden) {
    const bool by_key = SCALES_MASKED_KEYS && flags & MASKED;
    if (HALF_SCORES && k_scale != last_scale) flags |= NEW_SCALE;
    last_scale = k_scale;
    const u32 stage = n % STAGES;
    stream.steps.wait_to_write(n);
    Step& step = stream.step[stage];
    if (lane < KEYS / 32) step.hidden[lane] = hidden;
    __syncwarp();
    if (is_leader()) {
      Barrier& full = stream.steps.full[stage];
      step.flags = flags, step.first_key = first_key, step.k_scale = by_key ? 1.0f : k_scale;
      if (flat_tile >= 0) {
        const u8* keys = (by_key ? p.masked_k : p.k) + flat_tile * (KEYS * PADDED);
        full.copy(stream.k[stage], keys, KEYS * PADDED);
        if (by_key)
          full.copy(stream.key_scales[stage], p.masked_scales + flat_tile * KEYS, 4 * KEYS);
      }
      if (values) full.copy(stream.v[stage], values, V_TILE * KEYS);
    }
    stream.steps.written(n++);
  };

  // Most steps have no flags, and follow the tile before. This warp's instructions hold up the
  // consumers that share its scheduler, so such a step gets the few that it needs.
  const auto send_plain = [&](const u8* keys, bool has_scale, float k_scale) {
    const u32 stage = n % STAGES;
    stream.steps.wait_to_write(n++);
    if (has_scale) *(int2*)&stream.step[stage] = {0, __float_as_int(k_scale)};
    __syncwarp();
    if (is_leader()) {
      Barrier& full = stream.steps.full[stage];
      full.expect(KEYS * (PADDED + V_TILE));
      full.copy_expected(stream.k[stage], keys, KEYS * PADDED);
      full.copy_expected(stream.v[stage], values, V_TILE * KEYS);
    }
    values += V_PADDED * KEYS;
  };

  for (u32 round = 0, item = blockIdx.x; item < item_count(p); round++) {
    const Place place = place_of(p, item);
    item = 0;  // until the next is claimed
    // Some row sees a key in `any`, and all rows see all keys in `all`.
    int2 any = {p.kv_len, 0}, all = {0, p.kv_len};
    UNROLL
    for (int i = 0; i < ROWS / 32; i++) {
      const int row = lane + 32 * i;
      const int2 outer = key_range(p, place, row, p.bounds, p.bounds_strides);
      const int2 range = BLOCK_MASK ? masking_range(p, place, row) : outer;
      if (outer.x < outer.y) any = {min(any.x, outer.x), max(any.y, outer.y)};
      all = {max(all.x, range.x), min(all.y, range.y)};
    }
    any = {__reduce_min_sync(ALL_LANES, any.x), __reduce_max_sync(ALL_LANES, any.y)};
    all = {__reduce_max_sync(ALL_LANES, all.x), __reduce_min_sync(ALL_LANES, all.y)};

    const i64 first_tile = i64(place.flat_kv_head) * tiles;
    const auto claim_next = [&] { item = queue.claim(round, p.item_counter, item_count(p)); };
    int starts = STARTS_ITEM;
    for (int base = any.x / KEYS; base * KEYS < any.y; base += 32) {
      const int own = base + lane;  // each lane looks at one tile
      bool live = own * KEYS < any.y, clear = own * KEYS >= all.x && (own + 1) * KEYS <= all.y;
      if (p.summary && live) consult_summary(p, place, own, live, clear);
      const float k_scale = live ? p.k_scales[first_tile + own] : 0.0f;
      bool is_full = false;
      if (BLOCK_MASK && live) {
        const int state = block_state(p, place, own);
        live = state != 0, is_full = state == FULL_BLOCK;
        clear |= is_full && (own + 1) * KEYS <= p.kv_len;
      }
      const u32 full_tiles = BLOCK_MASK ? __ballot_sync(ALL_LANES, is_full) : 0;
      const u32 clear_tiles = __ballot_sync(ALL_LANES, clear);
      const bool keeps_scale = !HALF_SCORES || __shfl_up_sync(ALL_LANES, k_scale, 1) == k_scale;
      const u32 plain_tiles = __ballot_sync(ALL_LANES, live && clear && keeps_scale);
      const u32 late_tiles = __ballot_sync(ALL_LANES, (own + CLAIM_LEAD) * KEYS >= any.y);
      NO_UNROLL
      for (u32 left = __ballot_sync(ALL_LANES, live); left;) {
        const int index = __ffs(left) - 1, tile = base + index;
        const bool masked = !(clear_tiles >> index & 1);
        u32 hidden = 0;
        if (masked && p.key_mask) {
          UNROLL
          for (int word = 0; word < KEYS / 32; word++) {
            const int key = min(tile * KEYS + 32 * word + lane, p.kv_len - 1);
            const u32 bits =
                __ballot_sync(ALL_LANES, !p.key_mask[place.batch * p.key_mask_stride + key]);
            if (lane == word) hidden = bits;
          }
        }
        int flags = starts | (masked ? MASKED : 0);
        if (masked && full_tiles >> index & 1) {  // only the end of the keys limits this one
          flags |= IGNORES_RANGES;
          hidden |= ~bits_between(0, p.kv_len - tile * KEYS - 32 * lane);
        }
        send(first_tile + tile, flags, tile * KEYS, __shfl_sync(ALL_LANES, k_scale, index), hidden);
        values = p.v + ((first_tile + tile) * V_PADDED + place.first_channel) * KEYS;
        starts = 0;
        if (!item && late_tiles >> index & 1) claim_next();
        const u32 following = (item ? plain_tiles : plain_tiles & ~late_tiles) >> index >> 1;
        const int end = index + __ffs(~following);
        const u8* keys = p.k + (first_tile + tile) * (KEYS * PADDED);
        NO_UNROLL
        for (int i = index + 1; i < end; i++) send_plain(keys += KEYS * PADDED, lane == i, k_scale);
        left &= ~bits_between(0, end);
      }
    }
    if (starts) {  // these rows see nothing, and get their zeros from one hidden tile
      send(-1, STARTS_ITEM | MASKED, 0, 1.0f, ~0u);
      values = nullptr;
    }
    if (!item) claim_next();
  }
  send(-1, ENDS_STREAM, 0, 1.0f, 0);
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        1) void prefill_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 shared[];
  static_assert(sizeof(Stream) + sizeof(ItemQueue) <= SHARED_BYTES);
  Stream& stream = *(Stream*)shared;
  ItemQueue& queue = *(ItemQueue*)(&stream + 1);
  if (threadIdx.x == 0) queue.ring.init(1, QUERY_WARPS);
  stream.init(QUERY_WARPS, 1);
  wait_for_earlier_kernels();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < PRODUCER_THREADS / 32) {
    become_producer<THREADS>();
    if (warp == 0) produce_steps(p, stream, queue);
    else produce_items(p, stream, queue);
  } else {
    become_consumer();
    consume(stream, {p.out, p.out_scales, p.static_scale}, {p.mask, p.mask_strides[3]}, p.scale,
            p.softcap);
  }
}
