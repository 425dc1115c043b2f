// The small tensors of a paged call, read so that no value in them leads outside the cache.
// Constants: PAGE.
#pragma once

// An int32 or int64 tensor. `unit` is the size of an element, and strides are in bytes.
INLINE i64 read_index(const char* entry, int unit) {
  return unit == 8 ? __ldg((const i64*)entry) : __ldg((const int*)entry);
}

INLINE int clamped(i64 x, int low, int high) { return x < low ? low : x > high ? high : int(x); }

template <class Params> INLINE int sequence_length(const Params& p, int sequence) {
  return clamped(read_index(p.seq_lens + sequence * p.lens_stride, p.lens_unit), 0, p.capacity);
}

// The raw table entry for `key`, or -1 unless `wanted`. Check it with `exists` only when it is
// needed, so that the load has time to arrive.
template <class Params> INLINE i64 page_of(const Params& p, int sequence, int key, bool wanted) {
  const char* row = p.tables + sequence * p.table_strides[0];
  return wanted ? read_index(row + u32(key) / PAGE * p.table_strides[1], p.table_unit) : -1;
}

template <class Params> INLINE bool exists(const Params& p, i64 page) {
  return u64(page) < u64(p.pages);
}
