// Shares out a decode call's blocks among its sequences. Each head has `p.pieces` blocks.
//
// Sequences get `p.splits` pieces each, unless one is over twice as long as their mean. Then each
// gets one, and the rest go by length, so that no piece is much longer than the others.
// Every warp works this out for itself, as that is quicker than a launch to do it.
#pragma once

constexpr int MOST_PIECES = 64;  // of one sequence. They can read at nearly the GPU's full rate.

struct Share {
  int sequence, split, splits;  // `sequence` is past the batch for a block that is left over
  int first_piece;
};

INLINE int live_count(const Params& p, int sequence) {
  const int2 live = live_keys(p, min(sequence, p.batch - 1));
  return sequence < p.batch ? live.y - live.x : 0;
}

INLINE Share even_share(const Params& p, int piece) {
  return {piece / p.splits, piece % p.splits, p.splits, piece - piece % p.splits};
}

INLINE Share share_by_length(const Params& p, int piece) {
  const int lane = threadIdx.x % 32;
  float total = 0.0f, longest = 0.0f;
  for (int first = 0; first < p.batch; first += 256) {
    UNROLL
    for (int i = 0; i < 256; i += 32) {
      const float keys = live_count(p, first + i + lane);
      total += keys, longest = fmaxf(longest, keys);
    }
  }
  total = across_lanes<1, 32>(total, Sum());
  if (across_lanes<1, 32>(longest, Max()) * p.batch <= 2.0f * total) return even_share(p, piece);

  // A little low, so that no rounding hands out more pieces than there are.
  const float pieces_a_key = 0.999f * (p.pieces - p.batch) / total;
  for (int first = 0, taken = 0; first < p.batch; first += 32) {
    const int splits = min(1 + int(live_count(p, first + lane) * pieces_a_key), MOST_PIECES);
    int end = splits;
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, end, distance);
      end += lane >= distance ? before : 0;
    }
    end += taken;
    if (const int owner = __popc(__ballot_sync(ALL_LANES, end <= piece)); owner < 32) {
      const int start = __shfl_sync(ALL_LANES, end - splits, owner);
      return {first + owner, piece - start, __shfl_sync(ALL_LANES, splits, owner), start};
    }
    taken = __shfl_sync(ALL_LANES, end, 31);
  }
  return {p.batch};
}
