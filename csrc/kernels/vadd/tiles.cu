// vadd for operands whose fast axes differ. x is out's fast axis. An input that is contiguous along
// y is "turned": it is loaded along y and reaches the thread that adds it through shared memory.
#include "../ptx/overlap.cuh"
#include "arguments.cuh"
#include "walk.cuh"

namespace pmpp::vadd {

extern __shared__ Vector<uint32_t, kVectorBytes / 4> staging[];

namespace {

struct TilesParams {
  Operands operands;
  Offsets x_strides, y_strides;
  int width, height;
  // A tile is 2^x_bits by 2^y_bits chunk lengths.
  int x_bits, y_bits;
  // For each input, which tile of shared memory it is turned in; -1 if it is not turned.
  int slots[kRoles];
  Divider tiles_across, tiles_down;
  Walk planes;
};

struct Point {
  int x, y;
};

template <typename Chunk, int kChunks>
class Tile {
  static constexpr int kSize = Chunk::kSize;
  using Words = typename Chunk::Words;
  using Fetched = typename Chunk::Fetched;

 public:
  __device__ __forceinline__ explicit Tile(const TilesParams& params) : params_(params) {
    uint32_t index = blockIdx.x;
    corner_.x = params.tiles_across.take(index) * kSize << params.x_bits;
    corner_.y = params.tiles_down.take(index) * kSize << params.y_bits;
    plane_ = params.planes(index);
  }

  __device__ __forceinline__ void fetch(Role role, Fetched (&fetched)[kChunks]) const {
    const bool turned = is_turned(role);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      // Past an edge, load the last chunk again.
      const Point within = turned ? along_y(i) : along_x(i);
      const Point point{min(corner_.x + within.x, params_.width - (turned ? 1 : kSize)),
                        min(corner_.y + within.y, params_.height - (turned ? kSize : 1))};
      Chunk::fetch(fetched[i], operand(role), offset(role, point), step(role));
    }
  }

  __device__ __forceinline__ void stage(Role role, const Fetched (&fetched)[kChunks]) const {
    if (!is_turned(role)) return;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Words words = Chunk::unpack(fetched[i], operand(role), 1);
      const Point point = along_y(i);
      Words* column = staged(role, point);
      const uint32_t lane = uint32_t(point.x) % kSize;
#pragma unroll
      for (int j = 0; j < kSize; ++j) column[j << params_.x_bits][lane] = words[j];
    }
  }

  // The thread's chunk `i` along x.
  __device__ __forceinline__ Words chunk(Role role, const Fetched& fetched, int i) const {
    if (is_turned(role)) return *staged(role, along_x(i));
    return Chunk::unpack(fetched, operand(role), step(role));
  }

  __device__ __forceinline__ void store(const Words& sum, int i) const {
    const Point within = along_x(i), point{corner_.x + within.x, corner_.y + within.y};
    if (point.x < params_.width && point.y < params_.height) {
      Chunk::store(sum, operand(kOut), offset(kOut, point));
    }
  }

 private:
  __device__ __forceinline__ const Operand& operand(Role role) const {
    return params_.operands.each[role];
  }
  __device__ __forceinline__ bool is_turned(Role role) const { return params_.slots[role] >= 0; }
  __device__ __forceinline__ int step(Role role) const { return params_.x_strides[role] != 0; }

  __device__ __forceinline__ int offset(Role role, Point point) const {
    return plane_[role] + point.x * params_.x_strides[role] + point.y * params_.y_strides[role];
  }

  // Where in the tile the thread's chunk `i` starts, when chunks lie along x and when along y.
  __device__ __forceinline__ Point along_x(int i) const {
    const int index = threadIdx.x + i * blockDim.x;
    return {(index & low_bits(params_.x_bits)) * kSize, index >> params_.x_bits};
  }
  __device__ __forceinline__ Point along_y(int i) const {
    const int index = threadIdx.x + i * blockDim.x;
    return {index >> params_.y_bits, (index & low_bits(params_.y_bits)) * kSize};
  }

  // Each band of rows permutes its chunks differently, which spreads a column over the banks.
  __device__ __forceinline__ Words* staged(Role role, Point point) const {
    const int place = (uint32_t(point.x ^ point.y) / kSize) & low_bits(params_.x_bits);
    return reinterpret_cast<Words*>(staging) + params_.slots[role] * kChunks * blockDim.x +
           (point.y << params_.x_bits) + place;
  }

  static __device__ __forceinline__ int low_bits(int count) { return (1 << count) - 1; }

  const TilesParams& params_;
  Point corner_;
  Offsets plane_;
};

template <typename Chunk, int kChunks>
__global__ void add_tiles(const __grid_constant__ TilesParams params) {
  ptx::let_next_kernel_start();
  const Tile<Chunk, kChunks> tile(params);
  ptx::wait_for_earlier_kernels();

  typename Chunk::Fetched a[kChunks], b[kChunks];
  tile.fetch(kA, a);
  tile.fetch(kB, b);
  tile.stage(kA, a);
  tile.stage(kB, b);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    tile.store(Chunk::add(tile.chunk(kA, a[i], i), tile.chunk(kB, b[i], i), params.operands), i);
  }
}

template <Access kAccess, int... kChunks>
Step prepare_tiles(const Settings& settings) {
  const auto kernel = with_chunk<kAccess>(settings, [&](auto chunk) {
    using Chunk = decltype(chunk);
    return with_chunks<kChunks...>(settings, [](auto n) { return &add_tiles<Chunk, n.value>; });
  });
  const auto number = [&](const char* name, int index) -> int {
    return settings.integers(name).at(index);
  };
  const TilesParams params{{},
                           strides_of(settings, "strides", 0),
                           strides_of(settings, "strides", 1),
                           number("sizes", 0),
                           number("sizes", 1),
                           number("tile_bits", 0),
                           number("tile_bits", 1),
                           {-1, number("slots", 0), number("slots", 1)},
                           Divider(number("tiles", 0)),
                           Divider(number("tiles", 1)),
                           Walk(settings)};
  return make_step(settings, kernel, params, settings.integer("shared_bytes"));
}

const Registration whole("vadd_tiles_whole", prepare_tiles<Access::kWhole, 2, 4>);
const Registration single("vadd_tiles_single", prepare_tiles<Access::kSingle, 8>);

}  // namespace
}  // namespace pmpp::vadd
