// How a ragged batch is cut into items of 128 (token, head) pairs of one KV head of one sequence.
//
// As in triton/paged.py, the count of items is an upper bound, each finds its sequence by
// bisection, and the tokens after the last sequence form one more, empty, sequence.
//
// Constants: KV_HEADS, GROUP, DIM, LEAST_SLOTS, and those of the headers.
#pragma once

#include "attention/cuda/paging.cuh"
#include "attention/cuda/prefill_stream.cuh"

struct Place {
  int sequence, kv_head, first_token, first_row, rows;
  int tokens, position;  // the count of the sequence's queries, and where the first one stands
};

// Items come longest first. Blocks take them forwards, then backwards, which evens out their work.
INLINE u32 item_in_round(u32 round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

template <class Params> INLINE int query_edge(const Params& p, int sequence) {
  if (sequence == 0 || sequence > p.batch) return sequence ? p.tokens : 0;
  return clamped(read_index(p.cu_seqlens + sequence * p.cu_stride, p.cu_unit), 0, p.tokens);
}

// Sequence s owns the row tiles from here on.
template <class Params> INLINE int first_row_tile(const Params& p, int sequence) {
  return query_edge(p, sequence) * GROUP / ROWS + sequence;
}

template <class Params> INLINE Place place_of(const Params& p, int row_tile, int kv_head) {
  int low = 0;
  for (int high = p.batch + 1; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (first_row_tile(p, middle) <= row_tile) low = middle;
    else high = middle;
  }
  const int begin = query_edge(p, low), count = query_edge(p, low + 1) - begin;
  const int first_row = (row_tile - first_row_tile(p, low)) * ROWS;
  return {low,
          kv_head,
          begin,
          first_row,
          min(count * GROUP - first_row, ROWS),
          count,
          (low < p.batch ? sequence_length(p, low) : 0) - count};
}

INLINE int end_of_keys(const Place& place, int row) {
  return place.position + (place.first_row + min(row, place.rows - 1)) / GROUP + 1;
}

// A tile of keys that is ready for the stream. A slot may stay unwritten if the edges of the
// queries do not rise, so it holds nothing that could stall the stream.
struct alignas(128) Slot {
  u8 k[KEYS * DIM], v[DIM * KEYS];
  alignas(16) u32 hidden[KEYS / 32];
};

// The tiles first <= t < end of a sequence are gathered, t in slot (offset + t) * KV_HEADS + head.
struct Gathered {
  int first, end, offset;
};

// Each whole row tile brings one slot, which bounds the memory by the queries and not by the
// cache. The earliest keys get them, as the most queries see those. A sequence with few row tiles
// would not read its slots often enough.
template <class Params> INLINE Gathered gathered_tiles(const Params& p, const Place& place) {
  const int slots = place.tokens * GROUP / ROWS;
  const int first = (max(place.position + 1 - p.window, 0) + KEYS - 1) / KEYS;
  const int end = min(first + slots, (place.position + place.tokens) / KEYS);
  return {first, p.slots && slots >= LEAST_SLOTS ? end : first,
          place.first_token * GROUP / ROWS - first};
}
