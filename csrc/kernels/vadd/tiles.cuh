// vadd for operands whose fast axes differ. x is out's fast axis. An input that is contiguous along
// y is "turned": it is loaded along y and reaches the thread that adds it through shared memory.
#pragma once

#include "../ptx/pdl.cuh"
#include "arguments.cuh"
#include "walk.cuh"

namespace pmpp::vadd {

extern __shared__ Vector<uint32_t, kVectorBytes / 4> staging[];

namespace {

constexpr int kMostChunks = 16;

struct Point {
  int x, y;
};

// Where a chunk starts: in the tile, in an operand, and in the tile's shared memory.
struct Place {
  Point point;
  uint32_t offset;  // Elements from the tile's corner. Past an edge it may wrap around.
  uint32_t staged;  // Bytes.
};

// How an operand's chunks cover a tile. Thread t has the chunks numbered t + i * threads. All sizes
// are powers of two, so the place of that chunk is t's combined with that of i * threads, which the
// host works out. Computing each place anew takes more time than moving a single element does.
struct Cover {
  int x_stride, y_stride;
  // Which tile of shared memory the operand is turned in; -1 if it is not turned.
  int slot;
  // The offset of the operand's last chunk.
  uint32_t last;
  Place moves[kMostChunks];
};

struct TilesParams {
  Operands operands;
  Cover covers[kRoles];
  int width, height;
  // A tile is 2^x_bits by 2^y_bits chunk lengths.
  int x_bits, y_bits;
  Divider tiles_across, tiles_down;
  Walk planes;
};

// The place of an operand's chunk number `index`.
template <typename Chunk>
__host__ __device__ __forceinline__ Place locate(const TilesParams& params, Role role, int index) {
  constexpr uint32_t kSize = Chunk::kSize;
  const Cover& cover = params.covers[role];
  const bool turned = role != kOut && cover.slot >= 0;
  const int bits = turned ? params.y_bits : params.x_bits;
  const uint32_t along = (index & ((1 << bits) - 1)) * kSize, across = index >> bits;
  const uint32_t x = turned ? across : along, y = turned ? along : across;
  // Each band of rows permutes its chunks differently, which spreads a column over the banks.
  const uint32_t chunk = (y << params.x_bits) + ((x ^ y) / kSize & ((1 << params.x_bits) - 1));
  return {{int(x), int(y)},
          x * cover.x_stride + y * cover.y_stride,
          (chunk * kSize + x % kSize) * uint32_t{sizeof(typename Chunk::Word)}};
}

template <typename Chunk, int kChunks>
class Tile {
  static constexpr int kSize = Chunk::kSize;
  using Word = typename Chunk::Word;
  using Words = typename Chunk::Words;
  using Fetched = typename Chunk::Fetched;

 public:
  // Chunks that are added at once. Single elements share the branches on their dtypes this way.
  static constexpr int kBatch = kSize == 1 ? kChunks : 1;
  using Batch = Vector<Word, kBatch * kSize>;

  __device__ __forceinline__ explicit Tile(const TilesParams& params) : params_(params) {
    uint32_t index[] = {blockIdx.x};
    corner_.x = params.tiles_across.take(index[0]) * kSize << params.x_bits;
    corner_.y = params.tiles_down.take(index[0]) * kSize << params.y_bits;
    Offsets planes[1] = {};
    params.planes.advance(planes, index);
    const Offsets& plane = planes[0];
#pragma unroll
    for (int role = 0; role < kRoles; ++role) {
      const Cover& cover = params.covers[role];
      first_[role] = locate<Chunk>(params, Role(role), threadIdx.x);
      first_[role].offset += plane[role] + corner_.x * cover.x_stride + corner_.y * cover.y_stride;
    }
  }

  __device__ __forceinline__ void fetch(Role role, Fetched (&fetched)[kChunks]) const {
    if (operand(role).on_host) return;  // One branch, and not one for each chunk.
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      // Past an edge this loads some other chunk of the operand, whose sum is not stored.
      const int inside = min(offset(role, i), cover(role).last);
      Chunk::fetch(fetched[i], operand(role), inside, step(role));
    }
  }

  __device__ __forceinline__ void stage(Role role, const Fetched (&fetched)[kChunks]) const {
    if (!is_turned(role)) return;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Words words = Chunk::unpack(fetched[i], operand(role), 1);
      Word* column = staged<Word>(role, role, i);
#pragma unroll
      for (int j = 0; j < kSize; ++j) column[j * kSize << params_.x_bits] = words[j];
    }
  }

  // The thread's chunks along x, from chunk `first` on.
  __device__ __forceinline__ Batch gather(Role role, const Fetched (&fetched)[kChunks],
                                          int first) const {
    const auto collect = [&](auto chunk) {
      Batch batch;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Words words = chunk(first + i);
#pragma unroll
        for (int j = 0; j < kSize; ++j) batch[i * kSize + j] = words[j];
      }
      return batch;
    };
    if (is_turned(role)) return collect([&](int i) { return *staged<Words>(role, kOut, i); });
    return collect([&](int i) { return Chunk::unpack(fetched[i], operand(role), step(role)); });
  }

  __device__ __forceinline__ void store(const Batch& sums, int first) const {
    const Point room{params_.width - corner_.x - first_[kOut].point.x,
                     params_.height - corner_.y - first_[kOut].point.y};
#pragma unroll
    for (int i = first; i < first + kBatch; ++i) {
      Words words;
#pragma unroll
      for (int j = 0; j < kSize; ++j) words[j] = sums[(i - first) * kSize + j];
      const Point move = cover(kOut).moves[i].point;
      if (move.x < room.x && move.y < room.y) Chunk::store(words, operand(kOut), offset(kOut, i));
    }
  }

 private:
  __device__ __forceinline__ const Operand& operand(Role role) const {
    return params_.operands.each[role];
  }
  __device__ __forceinline__ const Cover& cover(Role role) const { return params_.covers[role]; }
  __device__ __forceinline__ bool is_turned(Role role) const { return cover(role).slot >= 0; }
  __device__ __forceinline__ int step(Role role) const { return cover(role).x_stride != 0; }

  __device__ __forceinline__ uint32_t offset(Role role, int i) const {
    return first_[role].offset + cover(role).moves[i].offset;
  }

  // In the shared memory of `role`, the start of the thread's chunk `i` of the operand `like`.
  template <typename T>
  __device__ __forceinline__ T* staged(Role role, Role like, int i) const {
    const uint32_t tile = cover(role).slot * blockDim.x * uint32_t{kChunks * sizeof(Words)};
    const uint32_t bytes = (tile + first_[like].staged) ^ cover(like).moves[i].staged;
    return reinterpret_cast<T*>(reinterpret_cast<char*>(staging) + bytes);
  }

  const TilesParams& params_;
  Point corner_;
  Place first_[kRoles];
};

template <typename Chunk, int kChunks>
__global__ void add_tiles(const __grid_constant__ TilesParams params) {
  ptx::pdl_launch_dependents();
  const Tile<Chunk, kChunks> tile(params);
  ptx::pdl_wait();

  typename Chunk::Fetched a[kChunks], b[kChunks];
  tile.fetch(kA, a);
  tile.fetch(kB, b);
  tile.stage(kA, a);
  tile.stage(kB, b);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kChunks; i += Tile<Chunk, kChunks>::kBatch) {
    tile.store(Chunk::add(tile.gather(kA, a, i), tile.gather(kB, b, i), params.operands), i);
  }
}

template <Access kAccess, int kChunks>
Step prepare_tiles(const Settings& settings) {
  static_assert(kChunks <= kMostChunks);
  require_chunks(settings, kChunks);
  const auto number = [&](const char* name, int index) -> int {
    return settings.integers(name).at(index);
  };
  TilesParams params{{},
                     {},
                     number("sizes", 0),
                     number("sizes", 1),
                     number("tile_bits", 0),
                     number("tile_bits", 1),
                     Divider(number("tiles", 0)),
                     Divider(number("tiles", 1)),
                     Walk(settings)};
  return with_chunk<kAccess, kAccess == Access::kSingle ? 4 : 8>(settings, [&](auto chunk) {
    using Chunk = decltype(chunk);
    for (const Role role : {kOut, kA, kB}) {
      Cover& cover = params.covers[role];
      cover.x_stride = strides_of(settings, "strides", 0)[role];
      cover.y_stride = strides_of(settings, "strides", 1)[role];
      cover.slot = role == kOut ? -1 : number("slots", role - kA);
      cover.last = number("spans", role) - (cover.x_stride ? Chunk::kSize : 1);
      for (int i = 0; i < kChunks; ++i) {
        cover.moves[i] = locate<Chunk>(params, role, i * settings.integer("threads"));
      }
    }
    const int shared_bytes = settings.integer("shared_bytes");
    return make_step(settings, &add_tiles<Chunk, kChunks>, params, shared_bytes);
  });
}

}  // namespace
}  // namespace pmpp::vadd
