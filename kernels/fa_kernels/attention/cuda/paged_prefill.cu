// FP8 prefill attention on Hopper, over a paged e4m3 cache, for a ragged batch.
//
// Each producer warp fetches 32 keys of a tile, in runs of RUN keys that lie within one page. V
// lands in a buffer of the warp's own, and is transposed from there into the next step. Pages
// outside the cache arrive as zeros, and the values of other keys that are not live are zeroed.
// That keeps them busy, so a fourth warpgroup quantizes the queries, if registers can be spared.
//
// Doing that for each item slows the consumers. So where paged_gather.cu has made a run of tiles
// ready, and all rows see them, one thread copies them as they are. The results are the same.
//
// Constants: THREADS, RUN, GATHERS, and those of the headers.

#include "attention/cuda/paged_items.cuh"
#include "attention/cuda/prefill_consumer.cuh"
#include "attention/cuda/prefill_queries.cuh"
#include "attention/cuda/transposer.cuh"

struct Params {
  TensorMap k, v;
  const Model* q;
  const char* tables;
  const char* seq_lens;
  const char* cu_seqlens;
  const int* order;
  const Slot* slots;
  const float* q_scale;
  const float* k_scale;
  const float* v_scale;
  const float* sinks;
  const float* static_scale;
  Out* out;
  float* out_scales;
  i64 q_strides[2], table_strides[2], lens_stride, cu_stride;
  i64 head_strides[4];
  int table_unit, lens_unit, cu_unit, pages, capacity, window, batch, tokens, row_tiles;
  float scale, softcap;
};

constexpr int FOURTH_WARPGROUP = PRODUCER_THREADS + 32 * CONSUMER_WARPS;  // its first thread

struct Shared {
  Stream stream;
  alignas(1024) u8 raw_values[2][KEYS * DIM];
  Barrier raw_arrived[2][PRODUCER_THREADS / 32];
};

// Without paged_order.cu, items run backwards. For a single sequence the spare ones come at the
// end, as a block that began with one would stay a long item behind.
INLINE Place place_in_round(const Params& p, u32 round) {
  const u32 item = item_in_round(round);
  if (p.order) return place_of(p, __ldg(p.order + item / KV_HEADS), item % KV_HEADS);
  const int end = p.batch == 1 ? (query_edge(p, 1) * GROUP + ROWS - 1) / ROWS : p.row_tiles;
  const int row_tile = end - 1 - item / KV_HEADS;
  return place_of(p, row_tile < 0 ? row_tile + p.row_tiles : row_tile, item % KV_HEADS);
}

INLINE void produce_item(const Params& p, Stream& stream, const Place& place, u32 n) {
  const auto token = [&](int row) {
    return i64(place.first_token + (place.first_row + row) / GROUP);
  };
  const auto head = [&](int row) {
    return place.kv_head * GROUP + (place.first_row + row) % GROUP;
  };
  const auto query = [&](int row) {
    return p.q + token(row) * p.q_strides[0] + head(row) * p.q_strides[1];
  };
  const int own = threadIdx.x % PRODUCER_THREADS;
  if (own < place.rows) prefetch(query(own)), prefetch(query(own) + DIM - 1);
  stream.items.wait_to_write(n);
  Item& item = stream.item[n % ITEMS];
  item.range[own] = {max(end_of_keys(place, own), 0) - p.window, end_of_keys(place, own)};
  item.out[own] = own < place.rows ? (token(own) * (KV_HEADS * GROUP) + head(own)) * DIM : -1;
  if (SINKS) item.sink[own] = read_or(p.sinks, head(own) * p.head_strides[3], -INFINITY) * LOG2E;
  if (own < DIM) item.v_scale[own] = read_or(p.v_scale, place.kv_head * p.head_strides[2], 1.0f);
  item.channels = DIM;

  const float factor =
      p.scale * LOG2E * read_or(p.k_scale, place.kv_head * p.head_strides[1], 1.0f);
  const auto scale_at = [&](int row) {
    return p.q_scale ? p.q_scale + head(row) * p.head_strides[0] : nullptr;
  };
  store_queries<PRODUCER_THREADS / 32>(stream, n, own / 32, place.rows, factor, query, scale_at);
  fence_for_mma();
  stream.items.written(n);
}

INLINE void produce_items(const Params& p, Stream& stream) {
  for (u32 round = 0, items = 0; item_in_round(round) < p.row_tiles * KV_HEADS; round++) {
    const Place place = place_in_round(p, round);
    if (uniform(place.rows) > 0) produce_item(p, stream, place, items++);
  }
}

// Sends the tiles `tile`..`end`, from step n on, and leaves the last V for the step after them.
// `slot` holds the tile before. The other warps wait, as a barrier's parity could not tell them how
// far this has come.
INLINE void send_gathered(Stream& stream, u32 n, const Slot* slot, int tile, int end, int warp) {
  if (warp == 0 && is_leader()) {
    NO_UNROLL
    for (;; n++, tile++, slot += KV_HEADS) {
      const u32 stage = n % STAGES;
      const Slot& next = slot[tile < end ? KV_HEADS : 0];
      const uint4 hidden = __ldg((const uint4*)next.hidden);
      Barrier& full = stream.steps.full[stage];
      stream.steps.wait_to_write(n);
      full.copy(stream.v[stage], slot->v, sizeof(slot->v));
      if (tile == end) break;
      full.copy(stream.k[stage], next.k, sizeof(next.k));
      const int flags = hidden.x | hidden.y | hidden.z | hidden.w ? MASKED : 0;
      stream.step[stage] = {flags, 1.0f, tile * KEYS, {hidden.x, hidden.y, hidden.z, hidden.w}};
      full.arrive(PRODUCER_THREADS / 32);
    }
  }
  __syncwarp();
  asm volatile("bar.sync 1, %0;" ::"n"(PRODUCER_THREADS) : "memory");
}

INLINE void produce_steps(const Params& p, Shared& shared) {
  constexpr int RUNS = 32 / RUN;
  Stream& stream = shared.stream;
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  u32 n = 0, fetched = 0, items = 0, dead_before = 0;
  bool has_values = false;  // whether step n got them from a slot
  // `fetch` starts the step's copies, while the values of the step before are on their way here.
  const auto send = [&](auto fetch) {
    u8* raw = shared.raw_values[(fetched + 1) % 2];
    shared.raw_arrived[(fetched + 1) % 2][warp].wait((fetched + 3) / 2);  // the use before, or -1
    if (dead_before) {
      for (int i = 0; i < CHUNKS && dead_before >> lane & 1; i++)
        ((uint4*)raw)[threadIdx.x * CHUNKS + i] = {};
      __syncwarp();
    }
    Transposer values(raw);
    stream.steps.wait_to_write(n);
    fetch();
    __syncwarp();
    if (!has_values) values.finish(stream.v[n % STAGES]);
    fence_for_mma();
    stream.steps.written(n);
    n++, fetched++, has_values = false;
  };

  for (u32 round = 0; item_in_round(round) < p.row_tiles * KV_HEADS; round++) {
    const Place place = place_in_round(p, round);
    if (uniform(place.rows) <= 0) continue;
    if (THREADS == FOURTH_WARPGROUP) produce_item(p, stream, place, items++);

    // Some row sees each key in first..end, and all rows see those in end - window..all_end.
    const int all_end = uniform(max(end_of_keys(place, 0), 0));
    const int end = uniform(max(end_of_keys(place, ROWS), 0)), first = max(all_end - p.window, 0);
    const int sequence = uniform(place.sequence), start = first / KEYS;
    const int end_tile = max((end + KEYS - 1) / KEYS, start + 1);
    // The tiles run_first..run_end come from slots, and so does V of the tile before them.
    const Gathered gathered = gathered_tiles(p, place);
    const int run_first = uniform(max(gathered.first, (end - p.window + KEYS - 1) / KEYS) + 1);
    const int run_end = GATHERS ? uniform(min(gathered.end, all_end / KEYS)) : 0;
    const bool has_run = GATHERS && run_first < run_end;
    for (int base = start; base < end_tile;) {
      // Each lane looks up the pages of one tile.
      const int key = (base + lane) * KEYS + 32 * warp;
      int pages[RUNS];
      u32 dead = ~bits_between(first - key, end - key);
      UNROLL
      for (int run = 0; run < RUNS; run++) {
        const u32 keys = bits_between(run * RUN, (run + 1) * RUN);
        const i64 entry = page_of(p, sequence, key + run * RUN, ~dead & keys);
        pages[run] = exists(p, entry) ? int(entry) : -1;
        if (pages[run] < 0) dead |= keys;
      }
      const u32 masked =
          __ballot_sync(ALL_LANES, dead || key < end - p.window || key + 32 > all_end);

      const int tiles = min((has_run && base < run_first ? run_first : end_tile) - base, 32);
      for (int index = 0; index < tiles; index++) {
        const int first_key = (base + index) * KEYS;
        const u32 own_dead = __shfl_sync(ALL_LANES, dead, index);
        int own_pages[RUNS];
        UNROLL
        for (int run = 0; run < RUNS; run++)
          own_pages[run] = __shfl_sync(ALL_LANES, pages[run], index);
        send([&] {
          if (!is_leader()) return;
          Barrier &keys_arrived = stream.steps.full[n % STAGES],
                  &raw_arrived = shared.raw_arrived[fetched % 2][warp];
          UNROLL
          for (int run = 0; run < RUNS; run++) {
            const int at = 32 * warp + RUN * run, row = u32(first_key + at) % PAGE;
            raw_arrived.copy(shared.raw_values[fetched % 2] + at * DIM, p.v, own_pages[run],
                             place.kv_head, row, RUN * DIM);
            keys_arrived.copy(stream.k[n % STAGES] + at * DIM, p.k, own_pages[run], place.kv_head,
                              row, RUN * DIM);
          }
          raw_arrived.arrive();
          Step& step = stream.step[n % STAGES];
          ((u8*)&step.flags)[warp] =
              (base + index == start ? STARTS_ITEM : 0) | (masked >> index & 1 ? u8(MASKED) : 0);
          step.hidden[warp] = own_dead, step.first_key = first_key, step.k_scale = 1.0f;
        });
        dead_before = own_dead;
      }
      base += tiles;
      if (has_run && base == run_first) {
        const i64 slot = i64(uniform(gathered.offset) + base - 1) * KV_HEADS + place.kv_head;
        send_gathered(stream, n, p.slots + slot, run_first, run_end, warp);
        n += run_end - base, base = run_end, has_values = true;
      }
    }
  }
  send([&] { ((u8*)&stream.step[n % STAGES].flags)[warp] = ENDS_STREAM; });
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void paged_prefill_kernel(
    const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x < 8) shared.raw_arrived[threadIdx.x / 4][threadIdx.x % 4].init(1);
  shared.stream.init(PRODUCER_THREADS / 32, PRODUCER_THREADS / 32);
  wait_for_earlier_kernels();
  if (threadIdx.x < PRODUCER_THREADS) {
    become_producer<THREADS>();
    produce_steps(p, shared);
  } else if (THREADS > FOURTH_WARPGROUP && threadIdx.x >= FOURTH_WARPGROUP) {
    become_producer<THREADS>();
    produce_items(p, shared.stream);
  } else {
    become_consumer();
    consume(shared.stream, {p.out, p.out_scales, p.static_scale}, {}, p.scale, p.softcap);
  }
}
