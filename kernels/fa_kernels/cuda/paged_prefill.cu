// FP8 prefill attention on Hopper, over a paged e4m3 cache, for a ragged batch.
//
// An item is 128 (token, head) pairs of one KV head of one sequence. As in triton/paged.py, the
// count of items is an upper bound, each finds its sequence by bisection, and the tokens after
// the last sequence form one more, empty, sequence.
//
// Each producer warp fetches 32 keys of a tile, in runs of RUN keys that lie within one page. V
// lands in a buffer of the warp's own, and is transposed from there into the next step. Pages
// outside the cache arrive as zeros, and the values of other keys that are not live are zeroed.
// That keeps them busy, so a fourth warpgroup quantizes the queries, if registers can be spared.
//
// Constants: THREADS, KV_HEADS, GROUP, RUN, and those of the headers.

#include "paging.cuh"
#include "prefill_consumer.cuh"
#include "prefill_queries.cuh"

struct Params {
  TensorMap k, v;
  const Model* q;
  const char* tables;
  const char* seq_lens;
  const char* cu_seqlens;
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

constexpr int CHUNKS = DIM / 16;                                          // of 16 bytes, in a key
constexpr int FOURTH_WARPGROUP = PRODUCER_THREADS + 32 * CONSUMER_WARPS;  // its first thread

struct Shared {
  Stream stream;
  alignas(1024) u8 raw_values[2][KEYS * DIM];
  Barrier raw_arrived[2][PRODUCER_THREADS / 32];
};

struct Place {
  int sequence, kv_head, first_token, first_row, rows;
  int position;  // of the sequence's first query
};

INLINE int query_edge(const Params& p, int sequence) {
  if (sequence == 0 || sequence > p.batch) return sequence ? p.tokens : 0;
  return clamped(read_index(p.cu_seqlens + sequence * p.cu_stride, p.cu_unit), 0, p.tokens);
}

// Sequence s owns the row tiles from query_edge(s) * GROUP / ROWS + s on. The last come first.
INLINE Place place_of(const Params& p, u32 item) {
  const int row_tile = p.row_tiles - 1 - item / KV_HEADS;
  int low = 0;
  for (int high = p.batch + 1; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (query_edge(p, middle) * GROUP / ROWS + middle <= row_tile) low = middle;
    else high = middle;
  }
  const int begin = query_edge(p, low), count = query_edge(p, low + 1) - begin;
  const int first_row = (row_tile - (begin * GROUP / ROWS + low)) * ROWS;
  return {low,
          int(item % KV_HEADS),
          begin,
          first_row,
          min(count * GROUP - first_row, ROWS),
          (low < p.batch ? sequence_length(p, low) : 0) - count};
}

INLINE int end_of_keys(const Place& place, int row) {
  return place.position + (place.first_row + min(row, place.rows - 1)) / GROUP + 1;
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
  Item& item = stream.item[n % 2];
  item.range[own] = {max(end_of_keys(place, own), 0) - p.window, end_of_keys(place, own)};
  item.out[own] = own < place.rows ? (token(own) * (KV_HEADS * GROUP) + head(own)) * DIM : -1;
  if (SINKS) item.sink[own] = read_or(p.sinks, head(own) * p.head_strides[3], -INFINITY) * LOG2E;
  if (own < DIM) item.v_scale[own] = read_or(p.v_scale, place.kv_head * p.head_strides[2], 1.0f);
  item.channels = DIM;

  const float factor =
      p.scale * LOG2E * read_or(p.k_scale, place.kv_head * p.head_strides[1], 1.0f);
  const auto given = [&](int row) {
    return p.q_scale ? p.q_scale + head(row) * p.head_strides[0] : nullptr;
  };
  store_queries<PRODUCER_THREADS / 32>(stream, n % 2, own / 32, place.rows, factor, query, given);
  fence_for_mma();
  stream.items.written(n);
}

INLINE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

// Transposes a warp's 32 keys of V, 16 channels at a time, with several loads always under way.
// A transposing load gives a thread two channels of two keys, which two byte shuffles sort.
struct Transposer {
  static constexpr int AHEAD = 4;
  u32 source, words[AHEAD][4];

  INLINE explicit Transposer(const u8* raw) {
    source = shared_address(raw) + swizzled<DIM, KEYS>(threadIdx.x, 0);
    UNROLL
    for (int chunk = 0; chunk < AHEAD; chunk++) load(chunk);
  }

  INLINE void load(int chunk) {
    u32(&x)[4] = words[chunk % AHEAD];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(source ^ 16 * chunk)
                 : "memory");
  }

  INLINE void finish(u8* tile) {
    const u32 target =
        shared_address(tile) + swizzled<KEYS, DIM>(threadIdx.x % 16, threadIdx.x / 16);
    UNROLL
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const u32(&x)[4] = words[chunk % AHEAD];
      const u32 sorted[4] = {__byte_perm(x[0], x[1], 0x6420), __byte_perm(x[0], x[1], 0x7531),
                             __byte_perm(x[2], x[3], 0x6420), __byte_perm(x[2], x[3], 0x7531)};
      if (chunk + AHEAD < CHUNKS) load(chunk + AHEAD);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       target + 16 * KEYS * chunk),
                   OPERANDS_4("r", sorted, 0)
                   : "memory");
    }
  }
};

INLINE void produce_items(const Params& p, Stream& stream) {
  for (u32 round = 0, items = 0; item_in_round(round) < p.row_tiles * KV_HEADS; round++) {
    const Place place = place_of(p, item_in_round(round));
    if (uniform(place.rows) > 0) produce_item(p, stream, place, items++);
  }
}

INLINE void produce_steps(const Params& p, Shared& shared) {
  constexpr int RUNS = 32 / RUN;
  Stream& stream = shared.stream;
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  u32 n = 0, items = 0, dead_before = 0;
  // `fetch` starts the step's copies, while the values of the step before are on their way here.
  const auto send = [&](auto fetch) {
    u8* raw = shared.raw_values[(n + 1) % 2];
    shared.raw_arrived[(n + 1) % 2][warp].wait((n + 3) / 2);  // use n - 1, which may be -1
    if (dead_before) {
      for (int i = 0; i < CHUNKS && dead_before >> lane & 1; i++)
        ((uint4*)raw)[threadIdx.x * CHUNKS + i] = {};
      __syncwarp();
    }
    Transposer values(raw);
    stream.steps.wait_to_write(n);
    fetch();
    __syncwarp();
    values.finish(stream.v[n % STAGES]);
    fence_for_mma();
    stream.steps.written(n);
    n++;
  };

  for (u32 round = 0; item_in_round(round) < p.row_tiles * KV_HEADS; round++) {
    const Place place = place_of(p, item_in_round(round));
    if (uniform(place.rows) <= 0) continue;
    if (THREADS == FOURTH_WARPGROUP) produce_item(p, stream, place, items++);

    // Some row sees each key in first..end, and all rows see those in end - window..all_end.
    const int all_end = uniform(max(end_of_keys(place, 0), 0));
    const int end = uniform(max(end_of_keys(place, ROWS), 0)), first = max(all_end - p.window, 0);
    const int sequence = uniform(place.sequence), start = first / KEYS * KEYS;
    for (int base = start; base == start || base < end; base += 32 * KEYS) {
      // Each lane looks up the pages of one tile.
      const int key = base + lane * KEYS + 32 * warp;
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

      const int tiles = min(max((end - base + KEYS - 1) / KEYS, 1), 32);
      for (int index = 0; index < tiles; index++) {
        const int first_key = base + index * KEYS;
        const u32 own_dead = __shfl_sync(ALL_LANES, dead, index);
        int own_pages[RUNS];
        UNROLL
        for (int run = 0; run < RUNS; run++)
          own_pages[run] = __shfl_sync(ALL_LANES, pages[run], index);
        send([&] {
          if (!is_leader()) return;
          Barrier &keys_arrived = stream.steps.full[n % STAGES],
                  &raw_arrived = shared.raw_arrived[n % 2][warp];
          UNROLL
          for (int run = 0; run < RUNS; run++) {
            const int at = 32 * warp + RUN * run, row = u32(first_key + at) % PAGE;
            raw_arrived.copy(shared.raw_values[n % 2] + at * DIM, p.v, own_pages[run],
                             place.kv_head, row, RUN * DIM);
            keys_arrived.copy(stream.k[n % STAGES] + at * DIM, p.k, own_pages[run], place.kv_head,
                              row, RUN * DIM);
          }
          raw_arrived.arrive();
          Step& step = stream.step[n % STAGES];
          ((u8*)&step.flags)[warp] =
              (first_key == start ? STARTS_ITEM : 0) | (masked >> index & 1 ? u8(MASKED) : 0);
          step.hidden[warp] = own_dead, step.first_key = first_key, step.k_scale = 1.0f;
        });
        dead_before = own_dead;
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
  if (threadIdx.x < PRODUCER_THREADS) {
    become_producer<THREADS>();
    produce_steps(p, shared);
  } else if (THREADS > FOURTH_WARPGROUP && threadIdx.x >= FOURTH_WARPGROUP) {
    become_producer<THREADS>();
    produce_items(p, shared.stream);
  } else {
    become_consumer();
    consume(shared.stream, {p.out, p.out_scales, p.static_scale}, {}, p.softcap);
  }
}
