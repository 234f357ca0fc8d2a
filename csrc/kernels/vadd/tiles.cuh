// vadd for aligned operands whose contiguous axes differ. x is out's. An input that is contiguous
// along y is loaded along y, so that the loads coalesce, and is transposed through shared memory.
#pragma once

#include "../ptx/pdl.cuh"
#include "arguments.cuh"
#include "offset_calculator.cuh"

namespace pmpp::vadd {

extern __shared__ Vector<uint32_t, kVectorBytes / 4> smem[];

namespace {

// Fragments per thread. Several make a tile large enough to read long runs along both axes.
constexpr int kFragments = 4;

struct Point {
  int x, y;
};

// Where a fragment starts: in the tile, in an operand, and in the tile's shared memory.
struct Position {
  Point point;
  uint32_t offset;  // Elements from the tile's origin. Past an edge it may wrap around.
  uint32_t smem_bytes;
};

// How threads map to an operand's fragments. Thread t has the fragments t + i * threads. All sizes
// are powers of two, so such a position is that of t combined with that of i * threads, which the
// host precomputes in `deltas`.
struct ThreadMap {
  int x_stride, y_stride;
  // The tile of shared memory that transposes the operand, or -1 if it needs none.
  int slot;
  // The offset of the operand's last fragment.
  uint32_t last;
  Position deltas[kFragments];
};

struct TilesParams {
  Operands operands;
  ThreadMap maps[kNumArgs];
  int width, height;
  // A tile's width and height are 2^log2_x and 2^log2_y times a fragment's length.
  int log2_x, log2_y;
  Divider tiles_x, tiles_y;
  OffsetCalculator planes;
};

// The position of an operand's fragment number `index`.
template <typename Fragment>
__host__ __device__ __forceinline__ Position locate(const TilesParams& params, Arg arg, int index) {
  constexpr uint32_t kSize = Fragment::kSize;
  const ThreadMap& map = params.maps[arg];
  const bool transposed = arg != kOut && map.slot >= 0;
  const int bits = transposed ? params.log2_y : params.log2_x;
  const uint32_t along = (index & ((1 << bits) - 1)) * kSize, across = index >> bits;
  const uint32_t x = transposed ? across : along, y = transposed ? along : across;
  // An XOR swizzle spreads a column over the banks of shared memory.
  const uint32_t fragment = (y << params.log2_x) + ((x ^ y) / kSize & ((1 << params.log2_x) - 1));
  return {{int(x), int(y)},
          x * map.x_stride + y * map.y_stride,
          (fragment * kSize + x % kSize) * uint32_t{sizeof(typename Fragment::Word)}};
}

template <typename Fragment>
class Tile {
  static constexpr int kSize = Fragment::kSize;
  using Word = typename Fragment::Word;
  using Words = typename Fragment::Words;
  using Loaded = typename Fragment::Loaded;

 public:
  __device__ __forceinline__ explicit Tile(const TilesParams& params) : params_(params) {
    uint32_t index[] = {blockIdx.x};
    origin_.x = params.tiles_x.take(index[0]) * kSize << params.log2_x;
    origin_.y = params.tiles_y.take(index[0]) * kSize << params.log2_y;
    Offsets planes[1] = {};
    params.planes.advance(planes, index);
    const Offsets& plane = planes[0];
#pragma unroll
    for (int arg = 0; arg < kNumArgs; ++arg) {
      const ThreadMap& map = params.maps[arg];
      first_[arg] = locate<Fragment>(params, Arg(arg), threadIdx.x);
      first_[arg].offset += plane[arg] + origin_.x * map.x_stride + origin_.y * map.y_stride;
    }
  }

  __device__ __forceinline__ void load(Arg arg, Loaded (&loaded)[kFragments]) const {
    if (operand(arg).on_host) return;  // One branch for all the fragments.
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      // Past an edge this loads another fragment of the operand, whose result is not stored.
      const int inside = min(offset(arg, i), map(arg).last);
      Fragment::load(loaded[i], operand(arg), inside, step(arg));
    }
  }

  __device__ __forceinline__ void store_to_smem(Arg arg, const Loaded (&loaded)[kFragments]) const {
    if (!is_transposed(arg)) return;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const Words words = Fragment::unpack(loaded[i], operand(arg), 1);
      Word* column = smem_address<Word>(arg, arg, i);
#pragma unroll
      for (int j = 0; j < kSize; ++j) column[j * kSize << params_.log2_x] = words[j];
    }
  }

  // The thread's fragment `i` along x.
  __device__ __forceinline__ Words get(Arg arg, const Loaded (&loaded)[kFragments], int i) const {
    if (is_transposed(arg)) return *smem_address<Words>(arg, kOut, i);
    return Fragment::unpack(loaded[i], operand(arg), step(arg));
  }

  __device__ __forceinline__ void store(const Words& result, int i) const {
    const Point remaining{params_.width - origin_.x - first_[kOut].point.x,
                          params_.height - origin_.y - first_[kOut].point.y};
    const Point delta = map(kOut).deltas[i].point;
    if (delta.x < remaining.x && delta.y < remaining.y)
      Fragment::store(result, operand(kOut), offset(kOut, i));
  }

 private:
  __device__ __forceinline__ const Operand& operand(Arg arg) const {
    return params_.operands.each[arg];
  }
  __device__ __forceinline__ const ThreadMap& map(Arg arg) const { return params_.maps[arg]; }
  __device__ __forceinline__ bool is_transposed(Arg arg) const { return map(arg).slot >= 0; }
  __device__ __forceinline__ int step(Arg arg) const { return map(arg).x_stride != 0; }

  __device__ __forceinline__ uint32_t offset(Arg arg, int i) const {
    return first_[arg].offset + map(arg).deltas[i].offset;
  }

  // The address of the thread's fragment `i` in `arg`'s tile, by the thread map of `layout_of`.
  template <typename T>
  __device__ __forceinline__ T* smem_address(Arg arg, Arg layout_of, int i) const {
    const uint32_t tile = map(arg).slot * blockDim.x * uint32_t{kFragments * sizeof(Words)};
    const uint32_t bytes =
        (tile + first_[layout_of].smem_bytes) ^ map(layout_of).deltas[i].smem_bytes;
    return reinterpret_cast<T*>(reinterpret_cast<char*>(smem) + bytes);
  }

  const TilesParams& params_;
  Point origin_;
  Position first_[kNumArgs];
};

template <typename Fragment>
__global__ void add_tiles(const __grid_constant__ TilesParams params) {
  ptx::pdl_launch_dependents();
  const Tile<Fragment> tile(params);
  ptx::pdl_wait();

  typename Fragment::Loaded a[kFragments], b[kFragments];
  tile.load(kA, a);
  tile.load(kB, b);
  tile.store_to_smem(kA, a);
  tile.store_to_smem(kB, b);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    tile.store(Fragment::add(tile.get(kA, a, i), tile.get(kB, b, i), params.operands), i);
  }
}

Step prepare_tiles(const Settings& settings) {
  require_fragments(settings, kFragments);
  const auto number = [&](const char* name, int index) -> int {
    return settings.integers(name).at(index);
  };
  TilesParams params{{},
                     {},
                     number("sizes", 0),
                     number("sizes", 1),
                     number("log2_tile", 0),
                     number("log2_tile", 1),
                     Divider(number("tiles", 0)),
                     Divider(number("tiles", 1)),
                     OffsetCalculator(settings)};
  return with_fragment<Access::kAligned>(settings, [&](auto fragment) {
    using Fragment = decltype(fragment);
    for (const Arg arg : {kOut, kA, kB}) {
      ThreadMap& map = params.maps[arg];
      map.x_stride = strides_of(settings, "strides", 0)[arg];
      map.y_stride = strides_of(settings, "strides", 1)[arg];
      map.slot = arg == kOut ? -1 : number("slots", arg - kA);
      map.last = number("spans", arg) - (map.x_stride ? Fragment::kSize : 1);
      for (int i = 0; i < kFragments; ++i) {
        map.deltas[i] = locate<Fragment>(params, arg, i * settings.integer("threads"));
      }
    }
    const int shared_bytes = settings.integer("shared_bytes");
    return make_step(settings, &add_tiles<Fragment>, params, shared_bytes);
  });
}

}  // namespace
}  // namespace pmpp::vadd
