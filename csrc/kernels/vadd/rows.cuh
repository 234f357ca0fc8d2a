// vadd along out's rows, for broadcast, sliced, misaligned and mixed operands, and for transposed
// planes that are too small to fill a tile.
#pragma once

#include "../ptx/pdl.cuh"
#include "arguments.cuh"
#include "walk.cuh"

namespace pmpp::vadd {
namespace {

struct RowsParams {
  Operands operands;
  Offsets steps;
  int length;
  uint32_t chunk_count;
  Divider chunks_per_row;
  Walk rows;
};

template <typename Chunk, int kChunks>
__global__ void add_rows(const __grid_constant__ RowsParams params) {
  const auto& each = params.operands.each;
  const auto& steps = params.steps;
  ptx::pdl_launch_dependents();

  const uint32_t first = blockIdx.x * blockDim.x * kChunks + threadIdx.x;
  Offsets offsets[kChunks] = {};
  uint32_t rows[kChunks];
  int columns[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    rows[i] = min(first + i * blockDim.x, params.chunk_count - 1);
    columns[i] = params.chunks_per_row.take(rows[i]) * Chunk::kSize;
  }
  params.rows.advance(offsets, rows);
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if constexpr (Chunk::kAccess == Access::kRagged) {
      columns[i] -= Chunk::lead(each[kOut], offsets[i][kOut]);
    }
#pragma unroll
    for (int role = 0; role < kRoles; ++role) offsets[i][role] += columns[i] * steps[role];
  }
  ptx::pdl_wait();

  typename Chunk::Fetched a[kChunks], b[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) Chunk::fetch(a[i], each[kA], offsets[i][kA], steps[kA]);
#pragma unroll
  for (int i = 0; i < kChunks; ++i) Chunk::fetch(b[i], each[kB], offsets[i][kB], steps[kB]);

  // All chunks are added at once, so that they share the branches on their dtypes.
  using Words = typename Chunk::Words;
  using Batch = Vector<typename Chunk::Word, kChunks * Chunk::kSize>;
  const auto gather = [&](const auto& fetched, Role role) {
    Vector<Words, kChunks> words;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) words[i] = Chunk::unpack(fetched[i], each[role], steps[role]);
    return bit_cast<Batch>(words);
  };
  const auto sums =
      bit_cast<Vector<Words, kChunks>>(Chunk::add(gather(a, kA), gather(b, kB), params.operands));
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (first + i * blockDim.x < params.chunk_count) {
      Chunk::store(sums[i], each[kOut], offsets[i][kOut], -columns[i], params.length - columns[i]);
    }
  }
}

template <Access kAccess, int kChunks>
Step prepare_rows(const Settings& settings) {
  require_chunks(settings, kChunks);
  const auto kernel =
      with_chunk<kAccess>(settings, [](auto chunk) { return &add_rows<decltype(chunk), kChunks>; });
  const RowsParams params{{},
                          strides_of(settings, "steps"),
                          int(settings.integer("length")),
                          uint32_t(settings.integer("chunk_count")),
                          Divider(settings.integer("chunks_per_row")),
                          Walk(settings)};
  return make_step(settings, kernel, params);
}

}  // namespace
}  // namespace pmpp::vadd
