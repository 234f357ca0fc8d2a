// Finds a group among offsets that only the device has seen.
#pragma once

#include <cstdint>

namespace pmpp::grouped {

struct Span {
  int group, start, end;
};

// A group ends at its offset, clamped to at least the end before it and at most `limit`. What
// is left after the last one counts as a further group. Whole warps call these functions.
struct Groups {
  const int* offsets;
  int64_t stride;
  int count, limit;

  __device__ __forceinline__ Span span(int group) const {
    Span found = {0, 0, 0};
    for (int first = 0; first <= group; first += 32) {
      found = from_lane(read(first, found.end), min(group - first, 31));
    }
    return found;
  }

  // The rows of tile `index`, where each group starts a new one. Empty past the last tile.
  template <int kHeight>
  __device__ __forceinline__ Span tile(int index) const {
    for (int first = 0, floor = 0; first <= count; first += 32) {
      Span own = read(first, floor);
      const int tiles = (own.end - own.start + kHeight - 1) / kHeight;
      const int through = scan(tiles, [](int x, int y) { return x + y; });
      if (const uint32_t later = __ballot_sync(~0u, index < through)) {
        own.start += (index - (through - tiles)) * kHeight;
        return from_lane(own, __ffs(later) - 1);
      }
      index -= __shfl_sync(~0u, through, 31), floor = __shfl_sync(~0u, own.end, 31);
    }
    return {count, 0, 0};
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  template <typename Combine>
  static __device__ __forceinline__ int scan(int value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(~0u, value, distance);
      if (lane() >= distance) value = combine(value, other);
    }
    return value;
  }

  static __device__ __forceinline__ Span from_lane(const Span& own, int source) {
    return {__shfl_sync(~0u, own.group, source), __shfl_sync(~0u, own.start, source),
            __shfl_sync(~0u, own.end, source)};
  }

  // One group for each lane, from `first` on. That one starts at `floor`.
  __device__ __forceinline__ Span read(int first, int floor) const {
    const int group = first + lane();
    const int given = group < count ? min(offsets[group * stride], limit) : limit;
    const int end = scan(max(given, floor), [](int x, int y) { return max(x, y); });
    const int before = __shfl_up_sync(~0u, end, 1);
    return {group, lane() ? before : floor, end};
  }
};

}  // namespace pmpp::grouped
