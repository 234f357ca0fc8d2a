// A mask's entries, read as the numbers that they add to the scores.
#pragma once

#include "../element.cuh"
#include "params.cuh"

namespace pmpp::attention {

template <typename Entry>
__device__ __forceinline__ float bias_of(Entry entry) {
  if constexpr (sizeof(Entry) == 1) {
    return entry ? 0.f : -INFINITY;
  } else {
    return convert<float>(entry);
  }
}

// Calls `body` with a pointer to the mask's entries.
template <typename Element, typename Body>
__device__ __forceinline__ void with_entries(const Mask& mask, Body body) {
  if (mask.type == MaskType::kBool) {
    body(static_cast<const uint8_t*>(mask.data));
  } else if (mask.type == MaskType::kElement) {
    body(static_cast<const Element*>(mask.data));
  } else {
    body(static_cast<const float*>(mask.data));
  }
}

__device__ __forceinline__ int64_t matrix_of(const Extents& extents, int batch, int head) {
  return batch * extents.batch_step + head * extents.head_step;
}

__device__ __forceinline__ int64_t row_of(const Extents& extents, int64_t matrix, int query) {
  return matrix * extents.rows_per_matrix + min(query, extents.rows_per_matrix - 1);
}

__device__ __forceinline__ Extent extent_of(const Extents& extents, int64_t matrix, int query) {
  return extents.rows[row_of(extents, matrix, query)];
}

__device__ __forceinline__ Span span_of(const Extents& extents, int64_t matrix, int query) {
  const int4 words = *reinterpret_cast<const int4*>(extents.spans + row_of(extents, matrix, query));
  return {words.x, words.y, words.z, static_cast<uint32_t>(words.w)};
}

// Whether the mask's row, whose entries start at `entries`, shows `key`.
template <typename Entry>
__device__ __forceinline__ bool shows(const Entry* entries, const Extent& extent, int key) {
  return key >= extent.low && key < extent.high && !(bias_of(entries[key]) <= extent.threshold);
}

// The keys outside which one of the work's queries sees nothing.
__device__ __forceinline__ Interval keys_of(const Params& params, const Work& work, int query) {
  if (params.mask.type == MaskType::kNone) {
    return params.band.around(query + work.diagonal, work.keys);
  }
  const Span span =
      span_of(params.extents, matrix_of(params.extents, work.batch, work.head), query);
  return {span.low, span.high};
}

}  // namespace pmpp::attention
