// Finds a group's rows from offsets that are on the device, so that the host never syncs.
#pragma once

#include <cstdint>

#include "warp_scan.cuh"

namespace pmpp::gemm {

struct GroupRange {
  int group, start, end;
};

// A group ends at its offset, clamped to at least the end before it and at most `limit`. What
// is left after the last one counts as a further group. Whole warps call these functions.
struct Groups {
  const int* offsets;
  int64_t stride;
  int count, limit;

  __device__ __forceinline__ GroupRange range(int group) const {
    GroupRange found = {0, 0, 0};
    for (int first = 0; first <= group; first += 32) {
      found = from_lane(read(first, found.end), min(group - first, 31));
    }
    return found;
  }

  // The rows of tile `index`, where each group starts a new tile. Empty past the last tile.
  template <int kTileM>
  __device__ __forceinline__ GroupRange tile(int index) const {
    for (int first = 0, floor = 0; first <= count; first += 32) {
      GroupRange own = read(first, floor);
      const int tiles = (own.end - own.start + kTileM - 1) / kTileM;
      const int through = warp_scan(tiles, [](int x, int y) { return x + y; });
      if (const uint32_t later = __ballot_sync(~0u, index < through)) {
        own.start += (index - (through - tiles)) * kTileM;
        return from_lane(own, __ffs(later) - 1);
      }
      index -= __shfl_sync(~0u, through, 31), floor = __shfl_sync(~0u, own.end, 31);
    }
    return {count, 0, 0};
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  static __device__ __forceinline__ GroupRange from_lane(const GroupRange& own, int source) {
    return {__shfl_sync(~0u, own.group, source), __shfl_sync(~0u, own.start, source),
            __shfl_sync(~0u, own.end, source)};
  }

  // Reads one group in each lane, from group `first` on, which starts at `floor`.
  __device__ __forceinline__ GroupRange read(int first, int floor) const {
    const int group = first + lane();
    const int given = group < count ? min(offsets[group * stride], limit) : limit;
    const int end = warp_scan(max(given, floor), [](int x, int y) { return max(x, y); });
    const int before = __shfl_up_sync(~0u, end, 1);
    return {group, lane() ? before : floor, end};
  }
};

}  // namespace pmpp::gemm
