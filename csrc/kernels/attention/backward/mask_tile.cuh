// A consumer warp's part of a tile of the mask. The warp copies it to shared memory in 16-byte
// vectors while its scores are computed, since loading entries one by one would take far longer.
#pragma once

#include "../../ptx/mma.cuh"
#include "params.cuh"

namespace pmpp::attention::backward {

// A row has one spare vector, because it may start anywhere within its first.
template <int kQueries, int kKeys, typename WidestEntry>
class MaskTile {
  template <typename Entry>
  static constexpr int kVectors = kKeys * sizeof(Entry) / kVectorBytes + 1;

 public:
  static constexpr int kBytes = kQueries * kVectors<WidestEntry> * kVectorBytes;

  // Starts the copy of the tile whose first entry is at `query` and `key` of `matrix`.
  template <typename Entry>
  __device__ __forceinline__ void fetch(const Params& params, const Entry* matrix, int query,
                                        int key, uint32_t to) {
    const int64_t step = params.mask.row * sizeof(Entry);
    const auto first = reinterpret_cast<uintptr_t>(matrix + key) + query * step;
    const int rows = step ? min(kQueries, params.queries - query) : 1;
    const int row_bytes = min(kKeys, params.keys - key) * static_cast<int>(sizeof(Entry));
    misalignment_ = first % kVectorBytes;
    __syncwarp();
#pragma unroll 2
    for (int i = threadIdx.x % kWarp; i < rows * kVectors<Entry>; i += kWarp) {
      const uintptr_t row = first + i / kVectors<Entry> * step;
      const int at = i % kVectors<Entry> * kVectorBytes - static_cast<int>(row % kVectorBytes);
      if (max(at, 0) < row_bytes) {
        ptx::cp_async(to + i * kVectorBytes, reinterpret_cast<const char*>(row) + at,
                      min(row_bytes - at, kVectorBytes));
      }
    }
    ptx::cp_async_commit();
  }

  __device__ __forceinline__ void wait() const {
    ptx::cp_async_wait<0>();
    __syncwarp();
  }

  // Where the entries of a query start. Those that lie outside the mask hold any value.
  template <typename Entry>
  __device__ __forceinline__ const Entry* row(const Params& params, const char* tile,
                                              int query) const {
    const int step = params.mask.row * sizeof(Entry) % kVectorBytes;
    const int pitch = params.mask.row ? kVectors<Entry> * kVectorBytes : 0;
    return reinterpret_cast<const Entry*>(tile + query * pitch +
                                          ((misalignment_ + query * step) & (kVectorBytes - 1)));
  }

 private:
  int misalignment_;
};

}  // namespace pmpp::attention::backward
