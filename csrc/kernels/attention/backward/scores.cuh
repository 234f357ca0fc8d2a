// The arithmetic between a consumer's products. It turns the scores S into the probabilities P, and
// dP into dS = P (dP - delta), in place.
//
// A thread has two rows, eight apart. Entry `i` is in row `i / 2 % 2`, and in the column that lies
// `i / 4 * 8 + i % 2` past the thread's first. In the pass of the keys, all of these matrices are
// transposed: rows are keys and columns are queries.
#pragma once

#include "../../ptx/approximate.cuh"
#include "../../ptx/pin.cuh"
#include "../../ptx/tma.cuh"
#include "shared_memory.cuh"

namespace pmpp::attention::backward {

template <typename Shape>
struct Scores {
  using Element = typename Shape::Element;
  static constexpr bool kOfKeys = Shape::kOfKeys;
  static constexpr int kCount = Shape::kBlockN / 2;

  float s[kCount], dp[kCount];
  // The records of the streamed queries in the pass of the keys, and else of the thread's own two.
  const QueryTile* tiles;
  QueryPair own;
  // The key of entry 0.
  int key;

  // Calls `body(i, pair, which, keys_on)` for each entry. Its query is number `which`
  // of `pair`, and its key lies `keys_on` past that of entry 0.
  template <typename Body>
  __device__ __forceinline__ void for_each(Body body) const {
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      const int column = 2 * first;
      const QueryPair pair =
          kOfKeys ? tiles[column / kTileRows].pairs[column % kTileRows / 2 + threadIdx.x % 4] : own;
#pragma unroll
      for (int i = first; i < first + 4; ++i) {
        const int half = i / 2 % 2, odd = i % 2;
        kOfKeys ? body(i, pair, odd, 8 * half) : body(i, pair, half, column + odd);
      }
    }
  }

  __device__ __forceinline__ bool is_inside(const QueryPair& pair, int which, int keys_on) const {
    return static_cast<uint32_t>(key - pair.low[which] + keys_on) < pair.count[which];
  }

  // A streamed row that is not finite spoils its whole column, so one row of entries shows it.
  __device__ __forceinline__ bool warp_sees_non_finite() const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 2 % 2) continue;
      sums[i % 2] += s[i];
      if constexpr (kOfKeys) sums[i % 2] += dp[i];
    }
    return __any_sync(kAllLanes, !isfinite(sums[0] + sums[1]));
  }

  // The derivative of tanh goes into dP, in such a way that it becomes a factor of dS.
  __device__ __forceinline__ void apply_soft_cap(const Params& params) {
    for_each([&](int i, const QueryPair& pair, int which, int) {
      const float tanh = 1.f - 2.f * ptx::reciprocal(ptx::exp2(s[i] * params.inverse_cap) + 1.f);
      s[i] = tanh * params.cap;
      dp[i] -= (dp[i] - pair.delta[which]) * (tanh * tanh);
    });
  }

  // Entries outside a query's keys may become anything, since `differentiate` hides them.
  template <typename Entry>
  __device__ __forceinline__ void apply_mask(const Params& params,
                                             const typename Shape::WarpMask& mask,
                                             const char* tile) {
    const int row = threadIdx.x % kWarp / 4, column = threadIdx.x % 4 * 2;
    const float inverse_scale = ptx::opaque_copy(params.inverse_scale);
    for_each([&](int i, const QueryPair& pair, int which, int keys_on) {
      const int query = kOfKeys ? column + i / 4 * 8 + which : row + 8 * which;
      const Entry* entries = mask.template row<Entry>(params, tile, query);
      const float bias = bias_of(entries[(kOfKeys ? row : column) + keys_on]);
      if constexpr (sizeof(Entry) > 1) {
        s[i] = pair.is_absorbed[which] ? 0.f : fmaf(bias, inverse_scale, s[i]);
      }
      if (bias <= (sizeof(Entry) > 1 ? pair.threshold[which] : -INFINITY)) {
        s[i] = -INFINITY, dp[i] = 0.f;
      }
    });
  }

  template <bool kIsMasked>
  __device__ __forceinline__ void differentiate(const Params& params) {
    for_each([&](int i, const QueryPair& pair, int which, int keys_on) {
      s[i] = ptx::exp2(fmaf(s[i], params.scale_log2, -pair.lse[which]));
      dp[i] = s[i] * (dp[i] - pair.delta[which]);
      if (kIsMasked && !is_inside(pair, which, keys_on)) s[i] = dp[i] = 0.f;
    });
  }
};

// Replaces the NaNs and infinities in a stage by zeros. A masked entry of P or dS is zero, but the
// tensor cores would still multiply it by them. A query that does see such a value has a record
// that spoils its gradients. Every warp that needs this does all of it, and so waits for no other.
template <typename Element>
__device__ __forceinline__ void zero_non_finite(char* stage, int bytes) {
  auto* values = reinterpret_cast<Element*>(stage);
#pragma unroll 1
  for (int i = threadIdx.x % kWarp; i < bytes / sizeof(Element); i += kWarp) {
    if (!isfinite(convert<float>(values[i]))) values[i] = convert<Element>(0.f);
  }
  ptx::fence_proxy_async();
  __syncwarp();
}

}  // namespace pmpp::attention::backward
